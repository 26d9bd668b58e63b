"""What a model reads in an episode, as token ids. Sampled tokens are never tokenised again."""

from collections.abc import Sequence

from trierl.chat.image_marks import without_images
from trierl.chat.messages import Chat
from trierl.core.errors import UserError
from trierl.core.image_store import digests_in
from trierl.core.trie import Tokens
from trierl.model.policy import Policy
from trierl.tasks.environments import Environment, Game, action_menu

REFLECTION = "Reflection: "


def plain(text: str) -> str:
    """Text that starts a sequence. It gets the tokenizer's start-of-text token, if there is one."""
    return Chat([{"role": "user", "content": text}], uses_template=False)


def reflection_prompt(observation: str) -> str:
    return plain(f"{without_images(observation)}\n{REFLECTION}".rstrip() + "\n")


def turn_prompt(game: Game, reflection: str) -> str:
    thought = f"{REFLECTION}{reflection}\n" if reflection else ""
    return f"{game.observation}\n{thought}{action_menu(game.actions)}"


class Transcript:
    """One episode's turns so far. Without `history`, each turn is read alone."""

    def __init__(self, env: Environment, limit: int | None) -> None:
        self._history, self._shorten, self._limit = env.history, env.shorten, limit
        self._turns: list[Tokens] = []

    def text_to_encode(self, prompt: str) -> str:
        return f"\n{prompt}" if self._history and self._turns else plain(prompt)

    def observe(self, ids: Tokens) -> Tokens:
        """What to read for the next action. The environment says how to shorten it to fit."""
        self._turns = [*self._turns, ids] if self._history else [ids]
        while self._limit is not None and (size := sum(map(len, self._turns))) > self._limit:
            self._turns = self._shorten(self._turns)
            if sum(map(len, self._turns)) >= size:
                raise UserError(
                    f"gave {size} tokens to read, and the model's context has room for "
                    f"{self._limit}: shorten the observations, or lower --max_new_tokens"
                )
        return sum(self._turns, ())

    def act(self, ids: Tokens) -> None:
        self._turns[-1] += ids


def new_transcripts(policy: Policy, count: int, env: Environment, room: int) -> list[Transcript]:
    limit = policy.context_length and policy.context_length - room
    return [Transcript(env, limit) for _ in range(count)]


def read_turns(
    policy: Policy, games: Sequence[Game], transcripts: Sequence[Transcript], prompts: Sequence[str]
) -> list[Tokens]:
    """Add each prompt to its transcript, and return what the model reads for each."""
    for game in games:
        if digests_in(game.observation):
            with game.reporting():
                raise UserError(
                    "gave an observation with an image's mark, and observations are text: to show "
                    "images, use an --environment of grpo_tools.py"
                )
    escaped = map(policy.renderer.as_observation, map(without_images, prompts))
    texts = [t.text_to_encode(prompt) for t, prompt in zip(transcripts, escaped, strict=True)]
    distinct = list(dict.fromkeys(texts))
    encoded = dict(zip(distinct, policy.encode(distinct), strict=True))
    contexts = []
    for game, transcript, text in zip(games, transcripts, texts, strict=True):
        with game.reporting():
            contexts.append(transcript.observe(encoded[text]))
    return contexts
