"""No accident to a settings file drops a rule."""

import asyncio

import dask.config
import pytest

from scheduler_plugins import config_reload
from scheduler_plugins.config import InvalidConfig, changes_between, parse_config
from scheduler_plugins.config_reload import ConfigWatcher

RULES = "gpuboost: {operators: [root], teams: {text: {limit: 1}}}"


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "dask").mkdir()
    monkeypatch.setattr(dask.config, "paths", [str(tmp_path / "dask")])
    monkeypatch.setitem(dask.config.config, "gpuboost", None)
    (path := tmp_path / "dask" / "gpuboost.yaml").write_text(RULES)
    return path


def started():
    watch = ConfigWatcher(lambda config: None)
    watch.check()
    return watch


def reload(watch):
    watch.adopt(asyncio.run(watch.read_candidate()))


def writing(text):
    return lambda file: file.write_text(text)


def dangle(file):
    file.unlink()
    file.symlink_to("nowhere")


BROKEN = {
    "a dangling link": (dangle, "cannot be read"),
    "a neighbour that cannot be read": (lambda file: file.with_name("more.yml").mkdir(), "cannot be read"),
    "bad YAML": (writing("gpuboost: {teams: ["), "malformed"),
    "bad bytes": (lambda file: file.write_bytes(b"gpuboost: \xff\x00"), "malformed"),
    "a list": (writing("- gpuboost"), "malformed"),
    "a misspelt section": (writing(RULES.replace("gpuboost", "gpubost")), "'gpubost' at the top level"),
    "a dotted key": (writing("gpuboost.operators: [root]"), "at the top level"),
    "lost indentation": (writing("gpuboost:\n  lease: 1m\noperators: [root]"), "'operators' at the top"),
    "two sections": (writing(f"{RULES}\ngpuboost: {{lease: 1m}}"), "'gpuboost' twice, again in line 2"),
    "two spellings": (writing("gpuboost: {strict-quotas: true, strict_quotas: false}"), "twice"),
    "a team twice": (writing("gpuboost: {teams: {text: {limit: 1}, text: {}}}"), "'text' twice"),
}
LOST = {
    "deleted": (lambda file: file.unlink(), "is gone"),
    "renamed": (lambda file: file.rename(file.with_suffix(".bak")), "is gone"),
    "emptied": (writing(""), "lost its gpuboost section"),
}


@pytest.mark.parametrize(("damage", "complaint"), (BROKEN | LOST).values(), ids=BROKEN | LOST)
def test_the_last_good_settings_stay(file, damage, complaint):
    watch = started()
    good = watch.config
    assert good.operators == {"root"}
    damage(file)
    with pytest.raises(InvalidConfig, match=complaint):
        reload(watch)
    dask.config.config["gpuboost"] = None  # As `dask.config.refresh` would leave it.
    watch.check()
    assert (watch.config, complaint in watch.problem) == (good, True)


@pytest.mark.parametrize(("damage", "complaint"), BROKEN.values(), ids=BROKEN)
def test_with_none_even_ordinary_tasks_stay_off_the_gpus(file, damage, complaint):
    damage(file)
    watch = started()
    assert (watch.was_ever_valid, watch.config.policy.require_reservation) == (False, True)
    assert complaint in watch.problem


@pytest.mark.parametrize(("more", "requires"), [("", False), (", requre-reservation: true", True)])
def test_a_typo_keeps_the_state_file_and_cordons_only_where_the_settings_would(file, more, requires):
    file.write_text(f"gpuboost: {{half-lief: 2h, state-path: /state{more}}}")
    config = started().config
    assert (str(config.state_path), config.policy.require_reservation) == ("/state", requires)


def test_settings_may_move_to_another_file_or_be_dropped_on_purpose(file):
    watch = started()
    moved = file.rename(file.with_name("rules.yml"))
    file.with_name("other.yaml").write_text("xgboost: {scheduler_address: here}")
    reload(watch)
    assert watch.config.operators == {"root"}
    moved.write_text("gpuboost: {}")
    reload(watch)
    assert watch.config == parse_config(None)


def test_an_error_quotes_nothing_from_the_file(file):
    file.write_text("key: 'private key\nmore")
    assert "private key" not in started().problem


def test_a_number_too_large_for_the_list_of_changes_to_carry_is_refused():
    with pytest.raises(InvalidConfig, match="max-priority must be an integer"):
        parse_config({"teams": {"text": {"max-priority": 2**64}}})


def test_changes_are_listed_by_their_effective_values():
    old = {"operators": ["root"], "lease": "2m", "teams": {"text": {"limit": 1, "members": ["intern"]}}}
    new = {"half-life": "1h", "teams": {"text": {"members": {"intern": 1}}}}
    assert changes_between(parse_config(old), parse_config(new)) == [
        {"setting": "half-life", "old": 86400, "new": 3600},
        {"setting": "operators", "old": ["root"], "new": None},
        {"setting": "teams.text.limit", "old": 1, "new": None},
    ]


def test_a_setting_that_another_thread_makes_during_a_check_is_kept(file, monkeypatch):
    def read_and_be_overtaken(earlier, usual=config_reload.read_sources):
        dask.config.config["gpuboost"] = {"lease": 77}
        return usual(earlier)

    file.unlink()
    monkeypatch.setattr(config_reload, "read_sources", read_and_be_overtaken)
    watch = started()
    assert dask.config.get("gpuboost.lease") == 77
    watch.check()
    assert watch.config.lease == 77
