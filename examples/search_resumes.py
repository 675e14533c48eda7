"""Searches long résumés by words and meaning. They open with the same form, so each is ranked by its best passage."""

import argparse
import json

import vivad

OPENING = (
    "입사 지원서. 본인은 채용 절차를 위한 개인정보의 수집과 이용에 동의합니다. "
    "수집 항목은 성명, 연락처, 학력과 경력이며, 채용이 끝난 날부터 180일 뒤에 파기됩니다. "
    "동의를 거부할 수 있으나, 그 경우에는 전형에 참여할 수 없습니다. "
    "아래에 적은 내용은 모두 사실이며, 사실과 다르면 합격이 취소될 수 있음을 확인합니다. "
    "제출한 서류는 요청하면 돌려받을 수 있고, 전형 결과는 전자우편으로 안내받겠습니다. "
    "전형 일정은 회사의 사정에 따라 바뀔 수 있음을 알고 있습니다.\n\n"
)
RESUMES = {
    "A": OPENING + "백엔드 개발자로 3년 동안 결제 서버를 만들었습니다. Python으로 정산 작업을 자동화했습니다.",
    "B": OPENING + "종합병원 간호사로 5년 동안 중환자실에서 환자를 돌보았습니다. 신규 간호사 교육도 맡았습니다.",
    "C": OPENING + "마케터로 4년 동안 화장품 브랜드의 광고를 기획했습니다. 소셜 미디어 캠페인을 운영했습니다.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="결제 서버 개발", help="a few words, or a whole posting")
    parser.add_argument("--server", default="127.0.0.1:50051")
    arguments = parser.parse_args()

    with vivad.Client(arguments.server) as client:
        ranking = client.rank(arguments.query, RESUMES.values())

    applicants = list(RESUMES)
    for result in ranking:
        row = {"applicant": applicants[result.index], "score": round(result.score, 3), "passage": result.text}
        print(json.dumps(row, ensure_ascii=False))


if __name__ == "__main__":
    main()
