"""`sapwood ui`."""

import sys
from contextlib import redirect_stdout

from sapwood.cli.arguments import ApiKey, AsJson, Host, Port
from sapwood.cli.reporting import handling_errors, report
from sapwood.cli.runs import Places

_LOOPBACK = "127.0.0.1"


def ui(
    places: Places = None,
    host: Host = _LOOPBACK,
    port: Port = 8008,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Serve a web page of runs: live curves, comparisons, findings, episodes and populations."""
    from sapwood.api import dashboard
    from sapwood.training.interrupts import Interrupted, run_to_end

    stdout = sys.stdout

    def announce(url: str) -> None:
        with redirect_stdout(stdout):
            report(as_json, {"url": url}, f"The page is at {url} until Ctrl-C.", indent=None)

    with handling_errors(as_json):
        if host != _LOOPBACK or api_key is not None:  # importing this is slower than all the rest
            from sapwood.api.serving import check_address

            check_address(host, api_key)
        try:
            run_to_end(dashboard.serve(places or (), host, port, api_key, announce))
        except Interrupted as interruption:
            if interruption.forced:  # otherwise this is how a server ends
                raise
