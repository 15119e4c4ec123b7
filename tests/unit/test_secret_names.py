"""Which of a job's own values are masked as secrets."""

import pytest

from prefect_trainer._remote.common import secret_names

VALUE = "a1b2c3d4e5f6a7b8c9"


@pytest.mark.parametrize(
    "fields",
    [
        {"HF_TOKEN": VALUE},
        {"WANDB_API_KEY": VALUE},
        {"logger": {"options": [{"password": VALUE}]}},
        ["train.py", "--hub-token", VALUE],
        [f"--api_key={VALUE}"],
        [f"+wandb.key={VALUE}"],
        ["sh", "-c", f"DB_PASSWORD='{VALUE}' python train.py"],
    ],
)
def test_a_value_with_a_secrets_name_is_found(fields):
    assert secret_names.values_in(fields) == [VALUE]


@pytest.mark.parametrize(
    "fields",
    [
        {"TOKENIZERS_PARALLELISM": "false", "TOKENIZER_DIR": "/models/tokenizer"},
        {"GOOGLE_APPLICATION_CREDENTIALS": "/keys/account.json"},
        {"HF_TOKEN": "none"},
        ["--metric_key", "accuracy", "--pad_token", "<|endoftext|>", "--max_tokens", "100000000"],
        ["--use_auth_token", "--output_dir", "results-1"],
    ],
)
def test_ordinary_settings_are_left_readable(fields):
    assert secret_names.values_in(fields) == []
