import json

from click.testing import CliRunner

from gpuboost.cli import main


def doctor(*options, exit_code=0):
    done = CliRunner().invoke(main, ["doctor", *options], catch_exceptions=False, color=True)
    assert done.exit_code == exit_code, done.output
    return done.stdout


def findings_of(*options, exit_code=0):
    answer = json.loads(doctor("--json", *options, exit_code=exit_code))
    assert answer["sound"] == (exit_code == 0)
    return answer["findings"]


def about(findings, subject):
    """By check. Of several findings of one check, the first."""
    return {each["check"]: each for each in reversed(findings) if subject in each["subject"]}


def outcomes(findings, subject):
    return {check: each["outcome"] for check, each in about(findings, subject).items()}
