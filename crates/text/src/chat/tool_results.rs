//! Chat templates show no ids, so a model pairs a turn's tool calls with their results by position alone.

use super::{Message, ToolCall};
use crate::{Result, refuse};

/// The indexes of the messages, with the results of each turn in the order of its calls.
pub fn order(messages: &[Message]) -> Result<Vec<usize>> {
    let mut order: Vec<_> = (0..messages.len()).collect();
    for (turn, message) in messages.iter().enumerate().filter(|(_, message)| message.tool_calls.len() > 1) {
        let results = messages[turn + 1..].iter().take_while(|later| later.role == "tool");
        let mut answers = vec![None; message.tool_calls.len()];
        let mut first_open = 0;
        for (index, result) in (turn + 1..).zip(results) {
            let mut open = (first_open..answers.len()).filter(|&call| answers[call].is_none());
            let Some(call) = open.find(|&call| may_answer(result, &message.tool_calls[call])) else {
                refuse!("the tool result in message {index} answers none of the open calls of message {turn}");
            };
            answers[call] = Some(index);
            first_open += answers[first_open..].iter().take_while(|answer| answer.is_some()).count();
        }
        if answers[first_open..].iter().any(Option::is_some) {
            refuse!("tool call {first_open} of message {turn} has no result, and a later call has one");
        }
        for (place, index) in order[turn + 1..].iter_mut().zip(answers.into_iter().flatten()) {
            *place = index;
        }
    }
    Ok(order)
}

fn may_answer(result: &Message, call: &ToolCall) -> bool {
    if !result.tool_call_id.is_empty() && !call.id.is_empty() {
        return result.tool_call_id == call.id;
    }
    result.tool_name.is_empty() || result.tool_name == call.name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ordered(calls: &[(&str, &str)], results: &[(&str, &str)]) -> Option<Vec<usize>> {
        let call = |&(id, name): &(&str, &str)| ToolCall { id: id.into(), name: name.into(), arguments: String::new() };
        let turn = Message { tool_calls: calls.iter().map(call).collect(), ..Message::default() };
        let result = |&(id, name): &(&str, &str)| Message {
            role: "tool".into(),
            tool_call_id: id.into(),
            tool_name: name.into(),
            ..Message::default()
        };
        order(&Vec::from_iter([turn].into_iter().chain(results.iter().map(result)))).ok()
    }

    #[test]
    fn results_follow_their_calls_by_id_then_by_name_then_as_they_came() {
        let calls = [("a", "score"), ("b", "score"), ("c", "stage")];
        assert_eq!(ordered(&calls, &[("c", ""), ("a", ""), ("b", "")]), Some(vec![0, 2, 3, 1]));
        assert_eq!(ordered(&calls, &[("", "stage"), ("", "score"), ("", "score")]), Some(vec![0, 2, 3, 1]));
        assert_eq!(ordered(&calls, &[("", ""), ("", "")]), Some(vec![0, 1, 2]));
    }

    #[test]
    fn a_result_that_would_land_on_another_call_is_refused() {
        let calls = [("a", "score"), ("b", "score")];
        assert_eq!(ordered(&calls, &[("b", "")]), None);
        assert_eq!(ordered(&calls, &[("a", ""), ("a", "")]), None);
        assert_eq!(ordered(&calls, &[("a", ""), ("x", "")]), None);
    }
}
