"""A Flask app that knows nothing of keys."""

from effects import apply
from flask import Flask, redirect, request

app = Flask(__name__)


@app.post("/orders/")
def order():
    request.get_data()
    apply(request.headers)
    return "ordered", 201


@app.post("/form")
def form():
    order()
    return redirect("/thanks")


@app.post("/port")
def port():
    return request.environ["REMOTE_PORT"]
