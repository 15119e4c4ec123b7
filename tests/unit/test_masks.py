"""A secret is masked in the forms in which programs print it."""

import base64
import json
import shlex
from urllib.parse import quote, quote_plus, urlencode

import pytest

from prefect_trainer._remote.common.text import Masker

FORMS = [str, repr, ascii, json.dumps, quote, quote_plus, shlex.quote, lambda text: quote(text, safe="")]
FORMS += [lambda text: urlencode({"t": text}), lambda text: json.dumps(text, ensure_ascii=False)]
FORMS += [lambda text: repr(text.encode()), lambda text: repr(f'say "{text}"')]


@pytest.mark.parametrize("secret", ["wJ/XU+n MARK", "pä\"ss'\\MARK", "it's MARK", "-----\nAAMARKAA\nBB\n", " MARK\n"])
def test_no_common_form_shows_it(secret):
    mask = Masker([secret])
    assert [shown for form in FORMS if "MARK" in (shown := mask(form(secret)))] == []


def test_it_is_masked_in_base64_and_as_a_number_and_other_values_stay():
    mask = Masker(["1234567890"])
    assert mask([base64.b64encode(b"1234567890").decode(), {"n": 1234567890}, 12345, None]) == [
        "***==",
        {"n": "***"},
        12345,
        None,
    ]
