"""Keys that a backend brings, in the forms that users paste them."""

import os
import subprocess
from pathlib import Path

import pytest

from prefect_trainer.engines.common.hosts import keys
from prefect_trainer.engines.slurm.settings import SlurmSettings
from prefect_trainer.engines.ssh.settings import SSHSettings

PASTED = [str, str.strip, lambda text: "\ufeff" + text.replace("\n", "\r\n")]
PASTED += [lambda text, gap=gap: text.replace("\n", gap) for gap in ("", " ", "\\n")]


def new_key(folder, *options, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-N", passphrase, "-f", folder / "key", *options], check=True)
    return (folder / "key").read_text()


@pytest.mark.parametrize("options", [["-t", "ed25519"], ["-t", "ecdsa", "-m", "PEM"], ["-t", "ecdsa", "-m", "PKCS8"]])
def test_ssh_reads_a_key_however_it_was_pasted_and_the_file_is_gone_afterwards(tmp_path, options):
    text = new_key(tmp_path, *options)
    for paste in PASTED:
        key = SSHSettings(hosts="a", private_key=paste(text)).private_key.get_secret_value()
        with keys.options_for(key, ()) as (*_, path):
            assert os.stat(path).st_mode & 0o777 == 0o600
            public = subprocess.check_output(["ssh-keygen", "-y", "-f", path], text=True)
        assert (public.split()[1], Path(path).exists()) == ((tmp_path / "key.pub").read_text().split()[1], False)


@pytest.mark.parametrize("options", [["-t", "ed25519"], ["-t", "ecdsa", "-m", "PEM"], ["-t", "ecdsa", "-m", "PKCS8"]])
def test_a_key_with_a_passphrase_is_refused_and_not_shown(tmp_path, options):
    with pytest.raises(ValueError, match="passphrase") as raised:
        SSHSettings(hosts="a", private_key=new_key(tmp_path, *options, passphrase="a secret"))
    assert "BEGIN" not in str(raised.value)


def test_what_is_no_key_or_has_no_use_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="not its path"):
        SSHSettings(hosts="a", private_key="~/.ssh/id_ed25519")
    with pytest.raises(ValueError, match="line 1 is not HOST TYPE KEY"):
        SSHSettings(hosts="a", known_hosts="~/.ssh/known_hosts")
    with pytest.raises(ValueError, match="private_key: there is no `login`"):
        SlurmSettings(private_key=new_key(tmp_path, "-t", "ed25519"))
