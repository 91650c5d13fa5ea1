"""The official clients against `coli serve` on int4 Granite."""

import json
import unittest

import anthropic
import ollama
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent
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
def base_url(loopback, granite, tmp_path_factory):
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

    def test_responses_fit_the_packages_types(self):
        greedy = {"model": "any", "temperature": 0, "max_output_tokens": 80}
        tool = {"type": "function", "name": "get_weather", "description": DESCRIPTION}
        request = {"tools": [{**tool, "parameters": PARAMETERS, "strict": False}], **greedy}
        events = pydantic.TypeAdapter(ResponseStreamEvent)

        def respond(items):
            for event in self.client.responses.create(input=items, stream=True, **request):
                events.validate_python(event.to_dict())
            with self.client.responses.stream(input=items, **request) as stream:
                self.assertEqual(stream.get_final_response().status, "completed")
            return event.response

        (call,) = respond(WEATHER).output
        self.assertIn("Boston", json.loads(call.arguments)["city"])
        result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
        self.assertIn("17", respond([*WEATHER, call, result]).output_text)
        parsed = self.client.responses.parse(input=PERSON, text_format=Person, **greedy)
        self.assertEqual(parsed.output_parsed.age, 36)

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
        self.models, self.messages = client.models, client.messages
        self.greedy = {"model": "any", "max_tokens": 80}
        self.greedy["extra_body"] = {"temperature": 0}

    def test_streamed_message_equals_plain(self):
        plain = self.messages.create(messages=CAPITAL, **self.greedy)
        self.assertIn("Paris", plain.content[0].text)
        self.assertEqual(plain.stop_reason, "end_turn")
        self.assertTrue(plain._request_id)
        (model,) = self.models.list()
        self.assertEqual((model.display_name, model.max_input_tokens), (model.id, 2048))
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


class Ollama(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def connect(self, base_url):
        self.client = ollama.Client(base_url, headers={"authorization": f"Bearer {KEY}"})
        self.greedy = {"model": "any", "options": {"temperature": 0, "num_predict": 80}}

    def test_streamed_generation_equals_the_plain_chat(self):
        plain = self.client.chat(messages=CAPITAL, **self.greedy)
        self.assertIn("Paris", plain.message.content)
        lines = list(self.client.generate(prompt=CAPITAL[0]["content"], stream=True, **self.greedy))
        self.assertEqual("".join(line.response for line in lines), plain.message.content)
        self.assertEqual((lines[-1].done_reason, lines[-1].eval_count), ("stop", plain.eval_count))

    def test_pydantic_schema_with_defs(self):
        reply = self.client.chat(messages=PERSON, format=Person.model_json_schema(), **self.greedy)
        self.assertEqual(Person.model_validate_json(reply.message.content).age, 36)

    def test_models_and_errors(self):
        (listed,), (loaded,) = self.client.list().models, self.client.ps().models
        self.assertEqual(listed.model, loaded.model)
        details = listed.details
        self.assertEqual((details.parameter_size, details.quantization_level), ("1.3B", "int4"))
        self.assertEqual(self.client.show(listed.model).capabilities, ["completion", "tools"])
        with self.assertRaisesRegex(ollama.ResponseError, "^embeddings are not offered"):
            self.client.embed(listed.model, "Hi")
