def pytest_itemcollected(item):
    """This folder's name is a keyword of its tests, which would pass for the mark `gpu`."""
    if not item.get_closest_marker("gpu"):
        item.keywords = {key: item.keywords[key] for key in item.keywords if key != "gpu"}
