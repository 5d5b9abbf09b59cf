import pytest

from nanoserve.models.rope import read_rope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def test_attn_factor_multiplies_yarns_scale(caplog):
    plain = read_rope({"rope_scaling": YARN}, 16)
    scaled = read_rope({"rope_scaling": {**YARN, "attn_factor": 0.8782488562869419}}, 16)
    assert plain.scale == pytest.approx(1.1386294) and scaled.scale == pytest.approx(1)
    assert not caplog.text


@pytest.mark.parametrize(("settings", "key"), [(YARN, "low_freq_factor"), ({}, "factor")])
def test_a_rope_key_that_is_not_read_is_named(caplog, settings, key):
    read_rope({"rope_parameters": {**settings, key: 2}}, 16)
    assert f"ignored: ['{key}']" in caplog.text
