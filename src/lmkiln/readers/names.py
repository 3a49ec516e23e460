"""What columns are usually called."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from lmkiln.readers.spelling import folded

_QUESTIONS = (
    "question, q, prompt, instruction, query, user question, customer question, faq, pergunta, pregunta, câu hỏi, "
    "frage, domanda, vraag, pertanyaan, soalan, tanong, pytanie, otázka, kérdés, întrebare, soru, fråga, spørgsmål, "
    "spørsmål, spurning, kysymys, küsimus, jautājums, klausimas, pitanje, vprašanje, pyetje, galdera, cwestiwn, ceist, "
    "swali, sual, savol, вопрос, питання, запитання, въпрос, питање, прашање, сұрақ, асуулт, ερώτηση, שאלה, سؤال, "
    "السؤال, پرسش, سوال, प्रश्न, सवाल, প্রশ্ন, கேள்வி, ప్రశ్న, ಪ್ರಶ್ನೆ, ചോദ്യം, પ્રશ્ન, ਸਵਾਲ, ප්‍රශ්නය, คำถาม, ຄຳຖາມ, សំណួរ, "
    "မေးခွန်း, ጥያቄ, კითხვა, հարց, 问题, 問題, 问, 問, 提问, 标准问题, 質問, 질문"
)
_ANSWERS = (
    "answer, a, completion, response, output, reply, resposta, respuesta, câu trả lời, trả lời, đáp án, antwort, "
    "réponse, risposta, antwoord, jawaban, jawapan, sagot, odpowiedź, odpověď, odpoveď, válasz, răspuns, cevap, yanıt, "
    "svar, vastaus, vastus, atbilde, atsakymas, odgovor, përgjigje, erantzuna, ateb, freagra, jibu, cavab, javob, "
    "ответ, відповідь, отговор, одговор, жауап, хариулт, απάντηση, תשובה, جواب, الجواب, إجابة, الإجابة, پاسخ, उत्तर, "
    "जवाब, উত্তর, பதில், సమాధానం, ಉತ್ತರ, ഉത്തരം, જવાબ, ਜਵਾਬ, පිළිතුර, คำตอบ, ຄຳຕອບ, ចម្លើយ, အဖြေ, መልስ, პასუხი, "
    "պատասխան, 答案, 回答, 答, 答复, 答え, 답변"
)
_LISTED = {
    "question": _QUESTIONS,
    "questions": "questions, perguntas, preguntas, fragen, domande, vragen, pytania, sorular, вопросы, الأسئلة, "
    "patterns, utterances, examples, training phrases, phrases",
    "wording": "alternative question, alternative questions, alternate question, alternate questions, alternatives, "
    "similar question, similar questions, variant, variants, variation, variations, paraphrase, paraphrases, "
    "wording, wordings, 相似问题, 相似问",
    "answer": _ANSWERS,
    "answers": "answers, responses, replies, respostas, respuestas, antworten, réponses, risposte, antwoorden, "
    "odpowiedzi, cevaplar, ответы, الأجوبة",
    "steps": "completions",
    "context": "context, input, contexto, ngữ cảnh, background",
    "choices": "choices, options",
    "system": "system, system prompt, system message, systeminstruction, system instruction",
    "history": "history, chat history",
    "tools": "tools, functions",
    "messages": "messages, conversations, conversation, contents",
    "chosen": "chosen, chosen response, chosen messages, response chosen",
    "rejected": "rejected, rejected response, rejected messages, response rejected",
    "label": "label, category, intent, class, gold label, tag, sentiment, label text, label name",
    "score": "score, similarity, similarity score, relatedness score, sim",
    "text": "text, sentence, utterance",
    "document": "content, body, document, article, story, passage, code",
    "first": "sentence1, sentence 1, sentence a, sent1, sent0, text1, text 1, text a, question1, question 1, anchor, "
    "premise, #1 string, s1",
    "second": "sentence2, sentence 2, sentence b, sent2, text2, text 2, text b, question2, question 2, positive, pos, "
    "positives, hypothesis, #2 string, s2",
    "negative": "negative, neg, negatives, hard neg, hard negative, hard negatives",
    "title": "title, heading, headline",
    "other": "id, idx, index, uid, uuid, url, stt",
}
_ROLES = {folded(name): role for role, names in _LISTED.items() for name in names.split(", ")}
# Further wordings of a question, and further negatives, come in numbered columns.
_NUMBERED = {"question": "wording", "wording": "wording", "negative": "negative"}


def column_key(name: object) -> str:
    """A header without its differences of case, spacing and Unicode form."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFC", str(name)).casefold()).strip(" :")


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """What a column of this name usually holds."""
    if len(name) > 40:
        return None
    key = folded(name)
    return _ROLES.get(key) or _NUMBERED.get(_ROLES.get(key.rstrip(" 0123456789"), ""))


def known_roles(cells: Iterable[str]) -> set[str]:
    """The kinds of column that these cells name. A single letter is more often data, so Q and A count only together."""
    named = {cell.strip(" :.").lower(): role for cell in cells if (role := role_of(cell))}
    both = "q" in named and "a" in named
    return {role for name, role in named.items() if both or name not in ("q", "a")}
