import numpy as np


def vectors(engine, texts, **options):
    return np.stack([out.embedding for out in engine.embed(texts, use_tqdm=False, **options)])


def scores(engine, query, documents, **options):
    outputs = engine.score(query, documents, use_tqdm=False, **options)
    return np.array([out.score for out in outputs])


def assert_near(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)
