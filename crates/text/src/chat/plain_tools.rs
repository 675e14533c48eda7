//! Tools for a template that does not write `<tool_call>` itself: they go into the messages as text.

use super::{CALL_CLOSE, CALL_OPEN, jinja::to_json};
use serde_json::{Value, json};

pub fn rewrite(messages: Vec<Value>, tools: Vec<Value>) -> Vec<Value> {
    let mut plain: Vec<(String, String)> = Vec::new();
    let mut after_result = false;
    for message in &messages {
        let [role, content] = ["role", "content"].map(|key| message[key].as_str().unwrap_or_default());
        let calls = message["tool_calls"].as_array().into_iter().flatten();
        let calls = calls.map(|call| format!("{CALL_OPEN}\n{}\n{CALL_CLOSE}", to_json(&call["function"])));
        let result = format!("<tool_response>\n{content}\n</tool_response>");
        match (role, plain.last_mut().filter(|_| after_result)) {
            ("tool", Some((_, results))) => *results += &format!("\n{result}"),
            ("tool", None) => plain.push(("user".into(), result)),
            _ => {
                let parts: Vec<_> =
                    [content.to_owned()].into_iter().filter(|text| !text.is_empty()).chain(calls).collect();
                plain.push((role.into(), parts.join("\n")));
            }
        }
        after_result = role == "tool";
    }
    if !tools.is_empty() {
        let tools: Vec<_> = tools.iter().map(|tool| to_json(&tool["function"])).collect();
        let offer = format!(
            "You can use these tools:\n{}\n\nTo use one, write:\n{CALL_OPEN}\n{{\"name\": NAME, \"arguments\": OBJECT}}\n{CALL_CLOSE}",
            tools.join("\n")
        );
        match plain.first_mut().filter(|first| first.0 == "system") {
            Some((_, system)) => *system += &format!("\n\n{offer}"),
            None => plain.insert(0, ("system".into(), offer)),
        }
    }
    plain.into_iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}
