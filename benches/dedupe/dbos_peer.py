"""A DBOS workflow with three steps and a transaction, on the PostgreSQL whose URL is the argument.

For each line `CLIENTS WORKFLOWS` on standard input, it runs that many workflows and prints a line.
"""

import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource
from sqlalchemy import text

url = sys.argv[1].replace("postgres://", "postgresql://")
DBOS(
    config={
        "name": "bench",
        "system_database_url": url,
        "executor_id": str(uuid.uuid4()),
        "log_level": "ERROR",
    }
)
database = SQLAlchemyDatasource.create(url, {"pool_size": 8, "pool_pre_ping": False})


@DBOS.step()
def step(number):
    return number


@database.transaction(isolation_level="READ COMMITTED")
def write():
    insert = text("INSERT INTO charges VALUES (:id, 1200, 'eur')")
    database.sql_session().execute(insert, {"id": str(uuid.uuid4())})


@DBOS.workflow()
def charge():
    for number in range(3):
        step(number)
    write()


def run(_):
    with SetWorkflowID(str(uuid.uuid4())):
        charge()


DBOS.launch()
for line in sys.stdin:
    clients, workflows = map(int, line.split())
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(run, range(workflows)))
    print("done", flush=True)
DBOS.destroy()
