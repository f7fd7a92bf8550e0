"""The process of Prefect's server and dashboard."""

from prefect.server.api import server
from prefect.settings import PREFECT_UI_URL

from ctrflow.environment import skip_full_collections
from ctrflow.flows.busy import retrying_when_busy
from ctrflow.stack.listening import serve

if __name__ == "__main__":
    skip_full_collections()
    serve(retrying_when_busy(server.create_app()), PREFECT_UI_URL.value())
