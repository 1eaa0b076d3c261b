"""`dam kyc clients`: manages the service's database. It needs no model, and works while the service is running."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from dam_jax.cli.shared import Database, Force
from dam_jax.errors import InputError

app = typer.Typer(help="List, add, re-key, erase and back up a service's clients.")

_Id = Annotated[str, typer.Argument(metavar="ID")]


@app.command("list")
def listing(db: Database) -> None:
    """Print a JSON line for each client."""
    from dam_jax.kyc.service.registry import Registry

    for client in Registry(db).listing():
        print(json.dumps(client))


@app.command()
def add(sketch: Annotated[Path, typer.Argument(metavar="SKETCH.json")], db: Database) -> None:
    """Register a client, and print its id and token."""
    from dam_jax.data import counting
    from dam_jax.kyc.service.registry import Registry

    counted = counting.read(sketch)
    print(json.dumps(Registry(db, create=True).add(counted)))


@app.command()
def rotate(client: _Id, db: Database) -> None:
    """Print a new token. The old one stops working."""
    from dam_jax.kyc.service.registry import Registry

    if (token := Registry(db).rotate(client)) is None:
        raise InputError(f"{db} has no client {client}")
    print(json.dumps({"id": client, "token": token}))


@app.command()
def remove(client: _Id, db: Database) -> None:
    """Erase a client and its sketch."""
    from dam_jax.kyc.service.registry import NOT_YET_ERASED, Registry

    clients = Registry(db)
    if not clients.remove(client):
        raise InputError(f"{db} has no client {client}")
    if not clients.scrub():
        logging.getLogger(__name__).warning("warning: %s; a running service erases them once it ends", NOT_YET_ERASED)


@app.command()
def backup(copy: Annotated[Path, typer.Argument(metavar="COPY")], db: Database, force: Force = False) -> None:
    """Write a consistent snapshot of the database."""
    from dam_jax.kyc.service.registry import Registry

    Registry(db).back_up(copy, force)
