"""What the model is asked. None of it goes to the applicant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import vivad
from pydantic import BaseModel, Field


@dataclass(frozen=True)
class Script:
    instructions: str
    resume_heading: str
    answer_heading: str
    ask_next: str
    ask_marks: str
    first_question: str
    spare_question: str  # for when the model gives none


SCRIPTS = {
    "en": Script(
        instructions="You interview job applicants. Follow up on the last answer, and check it against the résumé. "
        "Never raise age, family, health, religion or origin. Never evaluate the applicant.",
        resume_heading="Résumé:\n",
        answer_heading="The applicant said: ",
        ask_next="\n\nWrite one short interview question about that. Output only the question.",
        ask_marks="\n\nQuote a claim from the answer, and the one sentence of the résumé on the same subject, as JSON.",
        first_question="Please tell us about your recent work.",
        spare_question="Could you give a concrete example of that?",
    ),
    "ko": Script(
        instructions="당신은 채용 면접관입니다. 직전 답변을 이력서와 대조하여 꼬리 질문을 하세요. "
        "나이, 가족, 건강, 종교, 출신은 묻지 마세요. 지원자를 평가하는 말은 하지 마세요.",
        resume_heading="이력서:\n",
        answer_heading="지원자의 답변: ",
        ask_next="\n\n이 답변에 대한 짧은 면접 질문 하나를 존댓말로 쓰세요. 질문만 출력하세요.",
        ask_marks="\n\n답변의 주장과, 같은 내용을 다룬 이력서의 한 문장을 짝지어 JSON으로 인용하세요.",
        first_question="최근에 하신 일을 소개해 주세요.",
        spare_question="구체적인 사례를 하나 말씀해 주시겠어요?",
    ),
}


class Pair(BaseModel):
    # A spoken answer may be one long sentence, which any limit on the length could rule out.
    answer_quote: Annotated[str, vivad.Quote("answer", unit="sentence")]
    # Null lets the model say that the résumé has nothing on the subject.
    resume_quote: Annotated[str | None, vivad.Quote("resume", unit="sentence"), Field(max_length=400)]


class Pairs(BaseModel):
    pairs: list[Pair] = Field(min_length=1, max_length=2)


def question_chat(script: Script, resume: str, turns: Sequence[tuple[str, str]]) -> list[vivad.Message]:
    """The chat for `reply`, from each question and its answer. vivad appends the rest of the last answer.

    Each turn's chat begins with the one before, so the prefix cache holds all but the newest turn.
    """
    chat: list[vivad.Message] = [
        {"role": "system", "content": f"{script.instructions}\n\n{script.resume_heading}{resume}"}
    ]
    for number, (question, answer) in enumerate(turns, 1):
        ending = script.ask_next if number < len(turns) else answer and " "
        chat.append({"role": "assistant", "content": question})
        chat.append({"role": "user", "content": script.answer_heading + answer + ending})
    return chat


def marks_prompt(script: Script, resume: str, answer: str) -> str:
    return f"{script.resume_heading}{resume}\n\n{script.answer_heading}{answer}{script.ask_marks}"
