"""Which columns of a table hold what."""

from dataclasses import dataclass

from lmkiln.data.spelling import folded
from lmkiln.data.tables import Table
from lmkiln.errors import UserError

# In the form that `folded` gives.
_NAMES = {
    "question": (
        *("question", "questions", "q", "prompt", "instruction", "query", "pergunta", "perguntas", "pregunta"),
        *("cau hoi", "frage", "domanda", "pertanyaan", "вопрос", "问题", "問題", "質問", "질문"),
    ),
    "answer": (
        *("answer", "answers", "a", "completion", "response", "output", "reply", "resposta", "respostas"),
        *("respuesta", "cau tra loi", "tra loi", "dap an", "antwort", "reponse", "risposta", "jawaban", "ответ"),
        *("答案", "回答", "답변"),
    ),
    "context": ("context", "input", "contexto", "ngu canh"),
    "system": ("system", "system prompt"),
    "messages": ("messages", "conversations", "conversation"),
    "label": ("label", "category", "intent", "class", "gold label"),
    "score": ("score", "similarity"),
    "text": ("text", "sentence", "utterance"),
    "first": ("sentence1", "sentence 1", "text1", "text 1", "question1", "anchor", "premise"),
    "second": ("sentence2", "sentence 2", "text2", "text 2", "question2", "positive", "hypothesis"),
}


@dataclass(frozen=True)
class Columns:
    """The names that a user gave. A number counts from 1; "none" leaves a column that would be found unread."""

    question: str | None = None
    answer: str | None = None
    context: str | None = None
    label: str | None = None

    def find(self, table: Table, role: str, besides: tuple[str | None, ...] = ()) -> str | None:
        given = getattr(self, role, None)
        if given is not None:
            if table.find([given]) is None and given.isdigit() and 0 < int(given) <= len(table.columns):
                return table.columns[int(given) - 1]
            return None if given.lower() == "none" else table.require(given)
        found = [column for column in table.columns if folded(column) in _NAMES[role] and column not in besides]
        if len(found) > 1 and hasattr(self, role):
            raise UserError(
                f"In {table.name}, {found[0]!r} or {found[1]!r} could be the {role}. Name it with --{role}-column."
            )
        return found[0] if found else None

    def question_and_answer(self, table: Table) -> tuple[str, str] | None:
        answer = self.find(table, "answer")
        question = self.find(table, "question") or table.find(["input"])
        if question and answer:
            return question, answer
        if self.question or self.answer:
            raise missing_columns(table)
        return None


def missing_columns(table: Table) -> UserError:
    return UserError(
        f"Which columns of {table.name} hold the questions and the answers? "
        f"Name them with --question-column and --answer-column: {', '.join(table.columns[:30])}."
    )
