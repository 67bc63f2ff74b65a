import gc


def pytest_collection_finish():
    """The collector would go through all of torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
