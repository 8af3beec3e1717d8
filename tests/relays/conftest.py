import pytest

from tests.support.programs import program


@pytest.fixture(scope="session")
def llama_server():
    return program("llama-server")
