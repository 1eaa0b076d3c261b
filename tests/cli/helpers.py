import shlex

from dam_jax import cli


def dam(command):
    return cli.run(shlex.split(command))


def assert_refused(command, cause, workspace, capfd):
    def files():
        return {path: path.stat().st_mtime_ns for path in workspace.rglob("*")}

    before = files()
    assert dam(command) == 2
    out, err = capfd.readouterr()
    assert not out and len(err.splitlines()) == 1 and cause in err
    assert files() == before
