import gc
import os
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"
os.environ["OTEL_SDK_DISABLED"] = os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"
os.environ["TINKER_TELEMETRY"] = "0"
os.environ["TINKER_BASE_URL"] = "http://127.0.0.1:9"  # its default is the hosted service
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"
os.environ["AWS_ACCESS_KEY_ID"] = os.environ["AWS_SECRET_ACCESS_KEY"] = "testing"
os.environ["AWS_DEFAULT_REGION"] = "us-west-2"

import pytest
from support.runtime_fixtures import apps, aws, podman  # noqa: F401

STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = STATE.name  # or runs here would stop the sessions that real ones left
DEVICE_FIXTURES = {"accelerator", "second_device"}


def pytest_addoption(parser):
    help = "run the tests that need an accelerator, and only those, on tests/support/second_device.py"
    parser.addoption("--second-device", action="store_true", help=help)


def pytest_ignore_collect(collection_path, config):
    """Import only the files that test a device. The others take long, and may need absent packages."""
    if not (config.getoption("--second-device") or config.getoption("markexpr") == "gpu"):
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    words = [word.encode() for word in (*DEVICE_FIXTURES, "mark.gpu")]
    return not any(word in file.read_bytes() for file in files for word in words) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "accelerator" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
    if config.getoption("--second-device"):
        items[:] = [item for item in items if DEVICE_FIXTURES.intersection(item.fixturenames)]
    else:
        items[:] = [item for item in items if "second_device" not in item.fixturenames]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Only processes that run tests get here, so the one that deals them out never imports torch."""
    gc.disable()  # imports make no garbage, and would be searched for it again and again
    try:
        import torch

        torch.set_num_threads(1)  # tiny models gain nothing from a second thread, and workers need the core
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    from sapwood.cli.app import skip_last_collection

    skip_last_collection()


@pytest.fixture(scope="session")
def second_device():
    """The second device, which stands in wherever a manifest says `cuda`."""
    from support.second_device import stand_in_for_cuda

    return stand_in_for_cuda()


@pytest.fixture(scope="session")
def accelerator(request):
    """What a manifest calls this machine's GPU, or the second device under --second-device."""
    import torch

    if request.config.getoption("--second-device"):
        request.getfixturevalue("second_device")
    elif not torch.cuda.is_available():
        pytest.skip("needs CUDA, or --second-device")
    return "cuda"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models("llama") is the folder of a tiny random model, built on first use."""
    from support import tiny

    root = tmp_path_factory.mktemp("models")
    return lambda name: root / name if (root / name).exists() else tiny.save_model(name, root / name)


@pytest.fixture(scope="session")
def model(models):
    return models("llama")


@pytest.fixture
def project(tmp_path, model, monkeypatch):
    """A folder, which is also the working one, with a project that trains the tiny model."""
    from support import tiny

    monkeypatch.chdir(tmp_path)
    return tiny.write_project(tmp_path, model)
