"""The Responses API, with free reasoning and an answer that fits a Pydantic model."""

from typing import Literal

from connect import connect
from pydantic import BaseModel, Field


class Capital(BaseModel):
    capital: str = Field(min_length=1, max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


client, model = connect(__doc__)
response = client.responses.parse(
    model=model,
    input="Give the capital of Japan as JSON.",
    text_format=Capital,
    extra_body={"guided_decoding": "guard", "seed": 0},
)
print(repr(response.output_parsed))
print("report:", response.harmony_guard)
