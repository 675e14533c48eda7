//! Bytes to text that is final: whole characters, and nothing that a stop string or a tool call could still claim.

pub enum Found {
    Stop(String),
    /// The marker and the bytes after it.
    Marker(Vec<u8>),
}

#[derive(Clone)]
pub struct Text {
    stops: Vec<String>,
    /// Text that opens a tool call, and whether it does so only at the very start.
    marker: Option<(&'static str, bool)>,
    holds_spaces: bool,
    /// The bytes of an incomplete UTF-8 character.
    unfinished: Vec<u8>,
    text: String,
    settled: usize,
    taken: usize,
}

impl Text {
    pub fn new(stops: Vec<String>, marker: Option<(&'static str, bool)>, holds_spaces: bool) -> Self {
        Self { stops, marker, holds_spaces, unfinished: Vec::new(), text: String::new(), settled: 0, taken: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) -> Option<Found> {
        let bytes = [&std::mem::take(&mut self.unfinished), bytes].concat();
        for chunk in bytes.utf8_chunks() {
            self.text += chunk.valid();
            // Bytes that can never become a character are dropped when more text follows them.
            self.unfinished = chunk.invalid().to_vec();
        }
        let open = &self.text[self.settled..];
        let marker = self
            .marker
            .filter(|&(marker, first)| !first || self.text.starts_with(marker) || marker.starts_with(&self.text));
        let claims = self.stops.iter().map(|stop| (stop.as_str(), false)).chain(marker.map(|marker| (marker.0, true)));
        if let Some((at, is_marker, claim)) =
            claims.clone().filter_map(|(claim, is_marker)| Some((open.find(claim)?, is_marker, claim))).min()
        {
            let claimed = self.text.split_off(self.settled + at).into_bytes();
            return Some(if is_marker {
                Found::Marker([claimed, std::mem::take(&mut self.unfinished)].concat())
            } else {
                Found::Stop(claim.into())
            });
        }
        let claimable =
            open.char_indices().find(|&(at, _)| claims.clone().any(|claim| claim.0.starts_with(&open[at..])));
        let free = &open[..claimable.map_or(open.len(), |(at, _)| at)];
        self.settled += if self.holds_spaces { free.trim_end() } else { free }.len();
        None
    }

    pub fn append(&mut self, text: &str) {
        self.text += text;
    }

    /// Replaces the whole text. None of it may have been taken yet.
    pub fn replace(&mut self, text: String) {
        self.settled = text.len();
        self.text = text;
    }

    /// Makes all the text final, because no more will come.
    pub fn flush(&mut self, keep_spaces: bool) {
        if self.holds_spaces && !keep_spaces {
            self.text.truncate(self.text.trim_end().len().max(self.settled));
        }
        self.settled = self.text.len();
    }

    pub fn take(&mut self) -> Option<String> {
        let from = std::mem::replace(&mut self.taken, self.settled);
        (from < self.settled).then(|| self.text[from..self.settled].into())
    }

    pub fn whole(&self) -> &str {
        &self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_whole_characters_and_never_part_of_a_stop_string() {
        let mut text = Text::new(vec!["끝!".into()], None, false);
        let mut pieces = Vec::new();
        let stopped = "한 끝에 끝!뒤".bytes().position(|byte| {
            let found = text.push(&[byte]);
            pieces.extend(text.take());
            found.is_some()
        });
        assert_eq!((stopped, pieces), (Some(14), ["한", " ", "끝에", " "].map(String::from).to_vec()));
        assert_eq!(text.whole(), "한 끝에 ");
    }
}
