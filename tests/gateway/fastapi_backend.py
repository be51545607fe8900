"""A FastAPI app that knows nothing of keys."""

from effects import apply
from fastapi import FastAPI, Request

app = FastAPI()


@app.post("/orders/", status_code=201)
def order(request: Request):
    apply(request.headers)
