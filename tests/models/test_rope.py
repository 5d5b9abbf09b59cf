import pytest

from nanoserve.model.rope import read_rope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def test_attn_factor_multiplies_yarns_scale():
    plain = read_rope({"rope_scaling": YARN}, 16)
    scaled = read_rope({"rope_scaling": {**YARN, "attn_factor": 0.8782488562869419}}, 16)
    assert plain.scale == pytest.approx(1.1386294) and scaled.scale == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "key"), [(YARN, "low_freq_factor"), (YARN, "short_mscale"), ({}, "factor")]
)
def test_a_rope_key_that_is_not_read_is_refused(settings, key):
    with pytest.raises(ValueError, match=f"{key}.* is not supported"):
        read_rope({"rope_parameters": {**settings, key: 2}}, 16)


@pytest.mark.parametrize(
    "extra",
    [{"finetuned": True}, {"extrapolation_factor": 1.0}, {"mrope_section": [2]}, {"x": None}],
)
def test_one_that_changes_nothing_is_accepted(extra):
    plain, ours = (read_rope({"rope_scaling": YARN | more}, 16) for more in ({}, extra))
    assert ours.frequencies.equal(plain.frequencies) and ours.scale == plain.scale
