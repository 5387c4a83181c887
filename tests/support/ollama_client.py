"""The program behind `ask_ollama`. It runs in Ollama's network namespace, with JSON on stdin and stdout."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

HOST = "127.0.0.1:11434"


def post(route, body=None):
    request = Request(
        f"http://{HOST}{route}", body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        return json.load(build_opener(ProxyHandler({})).open(request))
    except HTTPError as error:
        return json.load(error)


def main(home):
    exports, requests = json.load(sys.stdin)
    variables = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": HOST, "OLLAMA_NO_CLOUD": "1"}
    variables["OLLAMA_MAX_LOADED_MODELS"] = "32"
    with Path(home, "ollama.log").open("wb") as log:
        server = subprocess.Popen(["ollama", "serve"], env=variables, stdout=log, stderr=log)
        try:
            while server.poll() is None:
                try:
                    post("/api/version")
                    break
                except URLError:
                    time.sleep(0.05)
            for name, folder in exports.items():
                command = ["ollama", "create", name, "-f", f"{folder}/Modelfile"]
                created = subprocess.run(command, env=variables, capture_output=True, text=True)
                if created.returncode:
                    sys.exit(created.stderr[-500:])
            print(json.dumps([post(route, body) for route, body in requests]))
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main(sys.argv[1])
