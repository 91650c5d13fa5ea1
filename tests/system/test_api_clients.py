"""The official clients against `coli serve` on int4 Granite."""

import json
import unittest

import anthropic
import openai
import pydantic
import pytest
from support import Coli, eventually, fetch

KEY = "a-key-for-this-test"
CAPITAL = [{"role": "user", "content": "What is the capital of France? One word."}]
WEATHER = [{"role": "user", "content": "What is the weather in Boston right now?"}]
REPORT = '{"temperature_celsius": 17, "sky": "cloudy"}'
DESCRIPTION = "Get the current weather in a city"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
}


class Address(pydantic.BaseModel):
    city: str
    zip_code: str


class Person(pydantic.BaseModel):
    name: str
    age: int
    address: Address


PERSON = [
    {
        "role": "user",
        "content": "As JSON: Ada is 36 and lives in Boston, zip code 02134.",
    }
]


@pytest.fixture(scope="module")
def base_url(granite, tmp_path_factory):
    with Coli(tmp_path_factory.mktemp("server")) as coli:
        _, url = coli.serve("--model", granite, "--ctx", 2048, "--api-key", KEY)
        eventually(lambda: fetch(f"{url}/ready"))
        yield url


class OpenAI(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def connect(self, base_url):
        self.client = openai.OpenAI(base_url=f"{base_url}/v1", api_key=KEY)
        self.addCleanup(self.client.close)
        self.chat = self.client.chat.completions
        self.greedy = {"model": "any", "temperature": 0, "max_tokens": 80}

    def test_streamed_chat_equals_plain_and_reuses_the_prompt(self):
        plain = self.chat.create(messages=CAPITAL, logprobs=True, **self.greedy)
        self.assertIn("Paris", plain.choices[0].message.content)
        self.assertLessEqual(plain.choices[0].logprobs.content[0].logprob, 0)
        with self.chat.stream(
            messages=CAPITAL, stream_options={"include_usage": True}, **self.greedy
        ) as stream:
            streamed = stream.get_final_completion()
        self.assertEqual(streamed.choices[0].message.content, plain.choices[0].message.content)
        cached = streamed.usage.prompt_tokens_details.cached_tokens
        self.assertEqual(cached, plain.usage.prompt_tokens - 1)

    def test_completion_stops_at_a_string(self):
        reply = self.client.completions.create(prompt="1, 2, 3, 4,", stop=" 7", **self.greedy)
        self.assertEqual(reply.choices[0].text, " 5, 6,")

    def test_tool_round_trip(self):
        function = {"name": "get_weather", "description": DESCRIPTION}
        function["parameters"] = PARAMETERS
        request = {"tools": [{"type": "function", "function": function}], **self.greedy}
        for choice in ["auto", "required"]:
            with self.chat.stream(messages=WEATHER, tool_choice=choice, **request) as stream:
                first = stream.get_final_completion().choices[0]
            self.assertEqual(first.finish_reason, "tool_calls")
            call = first.message.tool_calls[0]
            self.assertEqual(call.function.name, "get_weather")
            self.assertIn("Boston", json.loads(call.function.arguments)["city"])
        result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
        second = self.chat.create(messages=[*WEATHER, first.message, result], **request)
        self.assertIn("17", second.choices[0].message.content)

    def test_pydantic_schema_with_defs(self):
        self.assertIn("$defs", Person.model_json_schema())
        reply = self.chat.parse(messages=PERSON, response_format=Person, **self.greedy)
        person = reply.choices[0].message.parsed
        self.assertEqual((person.age, person.address.zip_code), (36, "02134"))

    def test_models_and_errors(self):
        (model,) = self.client.models.list()
        self.assertEqual(self.client.models.retrieve(model.id).id, model.id)
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.BadRequestError) as caught:
            self.client.completions.create(prompt="word " * 3000, **self.greedy)
        self.assertEqual(caught.exception.code, "context_length_exceeded")


class Anthropic(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def connect(self, base_url):
        client = anthropic.Anthropic(base_url=base_url, api_key=KEY)
        self.addCleanup(client.close)
        self.messages = client.messages
        self.greedy = {"model": "any", "max_tokens": 80}
        self.greedy["extra_body"] = {"temperature": 0}

    def test_streamed_message_equals_plain(self):
        plain = self.messages.create(messages=CAPITAL, **self.greedy)
        self.assertIn("Paris", plain.content[0].text)
        self.assertEqual(plain.stop_reason, "end_turn")
        with self.messages.stream(messages=CAPITAL, **self.greedy) as stream:
            streamed = stream.get_final_message()
        self.assertEqual(streamed.content[0].text, plain.content[0].text)
        counted = self.messages.count_tokens(model="any", messages=CAPITAL)
        usage = streamed.usage
        self.assertEqual(usage.input_tokens + usage.cache_read_input_tokens, counted.input_tokens)

    def test_tool_round_trip(self):
        tool = {"name": "get_weather", "description": DESCRIPTION}
        request = {"tools": [{**tool, "input_schema": PARAMETERS}], **self.greedy}
        with self.messages.stream(
            messages=WEATHER, tool_choice={"type": "any"}, **request
        ) as stream:
            first = stream.get_final_message()
        self.assertEqual(first.stop_reason, "tool_use")
        call = first.content[-1]
        self.assertIn("Boston", call.input["city"])
        result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
        turns = [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
        second = self.messages.create(messages=WEATHER + turns, **request)
        self.assertIn("17", second.content[0].text)

    def test_pydantic_schema_with_defs(self):
        reply = self.messages.parse(messages=PERSON, output_format=Person, **self.greedy)
        self.assertEqual(reply.parsed_output.address.zip_code, "02134")
