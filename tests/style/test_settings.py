"""`Settings`, and what each system makes of it."""

import dataclasses
import json
import pickle

import pytest

from dam_jax import kyc
from dam_jax.errors import InputError
from dam_jax.style import Settings, systems
from dam_jax.style.settings import from_record
from dam_jax.training import configs
from tests.style.test_stored_run import STORED


def test_a_system_brings_its_defaults_and_what_is_given_wins():
    assert (Settings().strategy, Settings(system="dast").strategy) == ("daml", "joint")
    assert Settings(system="crossalign", preset="paper").hidden == 500
    assert Settings(system="crossalign", preset="paper", hidden=9).hidden == 9


def test_settings_are_keywords():
    for kind in (Settings, kyc.Settings):
        with pytest.raises((TypeError, ValueError), match=r"keywords only|positional"):
            kind("none")


def test_another_systems_setting_is_an_attribute_only_if_it_was_given():
    assert Settings(system="fgim", beams=2).beams == 2 and not hasattr(Settings(system="fgim"), "beams")
    assert not hasattr(Settings(), "beam")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"preset": "huge"}, "preset: "),
        ({"system": "infill"}, "system: must be one of t5, crossalign"),
        ({"loss": "fgim"}, "loss: must be one of infill, pairs, made-pairs, paper"),
        ({"system": "fgim", "layers": 0}, "layers: .* greater than 0"),
        ({"reconstruction": False, "discriminator": False}, "no loss is left"),
        ({"beam": 3}, "beam: no such setting"),
        ({"resolution": 3}, "resolution: "),
    ],
)
def test_a_wrong_value_is_named(values, cause):
    with pytest.raises(InputError, match=cause):
        configs.checked(Settings, values)


def test_a_key_that_the_system_does_not_read_gets_one_warning(caplog):
    settings = Settings(system="fgim", beams=64, inner_lr=0.01, layers=1)
    dataclasses.replace(settings, hidden=8)
    assert caplog.messages == ['warning: system = "fgim" does not read beams, inner_lr']
    assert not hasattr(settings.system_settings, "beams")
    dataclasses.replace(Settings(beams=8), system="dast")
    assert caplog.messages[1:] == ['warning: system = "dast" does not read beams']


def test_replace_keeps_what_was_chosen_and_works_out_the_rest_again():
    assert dataclasses.replace(Settings(), preset="paper") == Settings(preset="paper") != Settings()
    chosen = dataclasses.replace(Settings(system="fgim", embedding=128), preset="paper", hidden=384)
    assert (chosen.embedding, chosen.hidden, chosen.batch_size) == (128, 384, 128)  # the first two were defaults too
    assert dataclasses.replace(Settings(), system="dast").strategy == "joint"


@pytest.mark.parametrize("preset", ["cpu", "paper"])
@pytest.mark.parametrize("system", systems.names())
def test_settings_survive_a_record_a_dictionary_and_a_pickle_in_silence(system, preset, caplog):
    settings = Settings(system=system, preset=preset, batch_size=8)
    record = json.loads(json.dumps(settings.read_values()))
    copies = from_record(record, "run"), Settings(**record), pickle.loads(pickle.dumps(settings))
    assert set(copies) == {settings} and not caplog.messages


def test_an_old_record_has_keys_that_its_system_never_read(caplog):
    record = json.loads((STORED.with_name("controlgen_2") / "run.json").read_text())["settings"]
    settings = from_record(record | {"beams": 9}, "run")
    assert (settings.hidden, settings.inner_lr) == (record["hidden"], record["inner_lr"]) and not caplog.messages
