import gc
import shutil
import weakref

import pytest

from nanoserve import Engine, SamplingParams
from nanoserve.trace import Recorder
from tests.trace.helpers import experiment, page_data


def test_it_records_whichever_call_steps_and_only_inside_its_block():
    engine, params = experiment(prompts=[]).engine, SamplingParams(max_tokens=3, seed=1)
    plain = engine.generate("The red fox", params, use_tqdm=False)[0]
    with Recorder(engine) as trace:
        traced = engine.generate("The red fox", params, use_tqdm=False)[0]
        assert "".join(engine.stream("The red fox", params)) == traced.text == plain.text
        engine.step()  # an idle step is no frame
    engine.generate("The red fox", params, use_tqdm=False)
    data = page_data(trace._page())
    assert [frame["number"] for frame in data["frames"]] == [3, 4, 5, 6, 7, 8, 9]
    assert [(r["id"], len(r["pieces"])) for r in data["requests"]] == [("1", 6), ("2", 6)]


def test_an_error_keeps_the_steps_so_far_and_the_trace_lets_go_of_the_engine():
    engine = experiment().engine
    with pytest.raises(KeyboardInterrupt), Recorder(engine) as trace:
        engine.step()
        raise KeyboardInterrupt
    alive, watchers = weakref.ref(engine), engine.session.watchers
    del engine
    gc.collect()
    assert alive() is None and not watchers
    assert repr(trace) == "Recorder(1 step, 3 requests)"


def test_a_model_without_a_tokenizer_shows_ids(hybrid, tmp_path):
    folder, options = hybrid
    shutil.copy(folder / "config.json", tmp_path)
    engine = Engine(tmp_path, num_blocks=8, **options)
    with Recorder(engine) as trace:
        engine.generate([5, 6], SamplingParams(max_tokens=0), use_tqdm=False)
    assert page_data(trace._page())["requests"][0]["pieces"] == ["<5>", "<6>"]


def test_misuse_is_explained_and_overwrites_nothing(tmp_path):
    with pytest.raises(TypeError, match="takes an Engine"):
        Recorder("a/model")
    trace, path = Recorder(experiment().engine), tmp_path / "page.html"
    path.write_text("earlier")
    with pytest.raises(RuntimeError, match="nothing is recorded"):
        trace.save(path)
    assert path.read_text() == "earlier"
    with trace:
        pass
    with pytest.raises(RuntimeError, match="records once"), trace:
        pass
