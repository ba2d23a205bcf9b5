"""Messages and their frames."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mypy import api as mypy

from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.facts import Gpu, GpuProcess, HostFacts
from hvdlaunch.shared.protocol.orders import StoreValue
from hvdlaunch.shared.protocol.questions import Reply


@given(st.lists(st.tuples(st.text(), st.none() | st.binary())), st.integers(1, 50), st.booleans())
def test_frames_survive_any_cutting(contents, step, text):
    messages = [StoreValue("scope", key, blob) for key, blob in contents]
    data, decoder = b"".join(wire.encode(message, text) for message in messages), wire.Decoder()
    assert [
        m for i in range(0, len(data), step) for m in decoder.feed(data[i : i + step])
    ] == messages


def test_nested_records_keep_their_types():
    gpu = Gpu(0, "GPU-0", processes=(GpuProcess(1, "python", None),))
    reply = Reply(HostFacts(gpus=(gpu,), file_sizes={"type": 1, "blob": None}))
    assert wire.decode(wire.encode(reply), Reply) == reply


@pytest.mark.parametrize(("right", "wrong"), [(b"key", b"kee"), (b"StoreValue", b"Unknown")])
def test_an_undeclared_field_or_type_is_refused(right, wrong):
    with pytest.raises(wire.WireError):
        wire.Decoder().feed(wire.encode(StoreValue("scope", "k")).replace(right, wrong))


def test_mypy_catches_a_misspelt_field(tmp_path):
    code = (
        "from hvdlaunch.shared.protocol.notices import Started\n"
        "Started(rank=0, pdi=1)\nStarted(0, 1).rnak"
    )
    report = mypy.run(["--config-file=", f"--cache-dir={tmp_path}", "-c", code])[0]
    assert 'Unexpected keyword argument "pdi"' in report
    assert 'has no attribute "rnak"' in report
