"""Makes a batch and then lists models through OpenAI's own SDK, with its default retries, and prints each status."""

import sys

import openai

client = openai.OpenAI(api_key="hunter2", base_url=sys.argv[1])
for call in [
    lambda: client.batches.create(input_file_id="file", endpoint="/v1/responses", completion_window="24h"),
    client.models.list,
]:
    try:
        call()
    except openai.APIStatusError as error:
        print(error.status_code)
