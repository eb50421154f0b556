import stat
import subprocess
from datetime import timedelta

import pytest
import yaml
from cryptography import x509

from tests.deploy.launching import CERTIFICATES, certify, environment


def attempt(folder, *users, **variables):
    command = [CERTIFICATES, folder, *users]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**variables), umask=0)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


def certificate_in(user_file):
    text = yaml.safe_load(user_file.read_text())["distributed"]["comm"]["tls"]["client"]["cert"]
    return x509.load_pem_x509_certificate(text.encode())


def test_everything_is_private_and_the_authoritys_key_is_in_one_file(tmp_path):
    folder = tmp_path / "a new folder"
    assert attempt(folder, "analyst").returncode == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o600, 0o700}
    files = contents(folder)
    secret = files.pop("authority/key.pem").splitlines()[2]
    assert sorted(files) == [
        "authority/ca.pem",
        "hosts/ca.pem",
        "hosts/cert.pem",
        "hosts/key.pem",
        "users/analyst.yaml",
    ]
    assert not any(secret in text for text in files.values())


def test_a_users_certificate_signs_nothing_serves_nobody_and_expires(tmp_path):
    attempt(tmp_path, "analyst", GPUBOOST_CERTIFICATE_DAYS=7)
    analyst = certificate_in(tmp_path / "users/analyst.yaml")
    analyst.verify_directly_issued_by(
        x509.load_pem_x509_certificate((tmp_path / "hosts/ca.pem").read_bytes())
    )
    assert not analyst.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    uses = analyst.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    assert list(uses) == [x509.ExtendedKeyUsageOID.CLIENT_AUTH]
    assert analyst.not_valid_after_utc - analyst.not_valid_before_utc < timedelta(days=7, minutes=1)


def test_odd_names_stay_whole_and_stay_in_their_folder(tmp_path):
    names = [
        "a/CN=root",
        "a%2FCN=root",
        "../up",
        "a+CN=root",
        "back\\slash\\",
        "$(id) `id` *",
        "東京 Équipe",
        "x" * 64,
    ]
    folder = certify(tmp_path / "cluster", *names)
    subjects = [
        [part.value for part in certificate_in(path).subject] for path in (folder / "users").iterdir()
    ]
    assert sorted(subjects) == sorted([name] for name in names)


@pytest.mark.parametrize(
    "name", ["", "a\nb", "\x1b[31m", " analyst", "x" * 65, b"\xff", "--force", "gpuboost-host"]
)
def test_a_bad_name_is_refused_before_anything_is_made(tmp_path, name):
    done = attempt(tmp_path, "analyst", name)
    assert (done.returncode, "name" in done.stderr, "\x1b" in done.stderr) == (2, True, False)
    assert not list(tmp_path.iterdir())


def test_a_second_run_adds_what_is_missing_and_replaces_nothing(tmp_path):
    before = contents(certify(tmp_path, "analyst"))
    done = attempt(tmp_path, "analyst", "contractor")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["Kept", "Kept", "Kept", "Made"]
    assert contents(tmp_path) == {
        **before,
        "users/contractor.yaml": (tmp_path / "users/contractor.yaml").read_bytes(),
    }


def test_a_lost_authority_is_not_replaced_by_one_that_the_hosts_do_not_trust(tmp_path):
    folder = certify(tmp_path / "cluster")
    (folder / "authority").rename(tmp_path / "safe")
    before, done = contents(folder), attempt(folder, "analyst")
    assert (done.returncode, "Restore" in done.stderr, contents(folder)) == (2, True, before)
