import traceback

import pytest
from peers import serving

from tensorswap import TensorSwapError
from tensorswap._connect import connect
from tensorswap._model import Model


def test_a_name_stays_text():
    error = TensorSwapError("NO_MATCH", "a\x1b[2J\r\n\x9b\u202eb")
    assert str(error) == "a\\u001b[2J\\u000d\\u000a\\u009b\\u202eb [NO_MATCH]"


def test_a_ticket_in_the_wrong_place_is_not_shown(tmp_path):
    (tmp_path / "a").write_text("a")
    with serving("share", tmp_path) as share, connect() as bridge:
        ticket = share["ticket"]
        model = Model(bridge, ticket)
        for call in (
            lambda: Model(bridge, f"@{ticket}"),
            lambda: Model(bridge, ticket[:-1]),
            lambda: model.read_file(ticket),
            lambda: connect(peer=ticket),
            lambda: connect(secret_file=ticket),
        ):
            with pytest.raises(TensorSwapError) as caught:
                call()
            assert ticket[10:40] not in "".join(traceback.format_exception(caught.value)) + repr(caught.value)
