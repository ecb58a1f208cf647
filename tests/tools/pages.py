"""Reading the data out of a viewer's page, without a browser."""

import base64
import gzip
import json
import re


def _unpacked(page, pattern):
    found = re.findall(rf'id="{pattern}" type="text/plain">(.*?)<', page)
    return [json.loads(gzip.decompress(base64.b64decode(text))) for text in found]


def data_of(function):
    return data_in(function.to_html())


def data_in(page):
    """A page's data, with the sites' `curves`, and the `nodes` after each pass by its name."""
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    (data["curves"],) = _unpacked(page, "curves")
    lists = _unpacked(page, r"pass\d+")
    data["nodes"] = {each["name"]: own for each, own in zip(data["passes"], lists, strict=True)}
    return data
