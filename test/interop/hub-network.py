"""Prints what huggingface_hub does under each set of proxy and certificate variables that it reads as JSON."""

import json
import os
import sys

import httpx2
from huggingface_hub import HfApi, close_session, get_session


def use(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
    close_session()


def are_proxied(urls: list[str], variables: dict[str, str]) -> list[bool]:
    """Asks the client which way it would go, and sends nothing."""
    use(variables)
    client = get_session()
    return [client._transport_for_url(httpx2.URL(url)) is not client._transport for url in urls]


def reaches(endpoint: str, variables: dict[str, str]) -> bool:
    use(variables)
    try:
        HfApi(endpoint=endpoint, token=False).model_info("org/model")
    except (httpx2.HTTPError, OSError):
        return False
    return True


request = json.load(sys.stdin)
proxied = [are_proxied(request["urls"], variables) for variables in request["routes"]]
reached = [reaches(request["endpoint"], variables) for variables in request["cases"]]
print(json.dumps({"proxied": proxied, "reached": reached}))
