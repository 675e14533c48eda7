use crate::{fixtures::*, harness::*};
use tonic::Code;
use unicode_normalization::UnicodeNormalization;
use vivad_proto::{EmbedRequest, embed_request::Overflow};

pub const MINILM: &str = "[embedding]\nmodel = 'sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2'";

#[tokio::test]
async fn a_roberta_in_ko_srobertas_layout_matches_sentence_transformers_in_a_batch_and_alone() {
    let server = Server::start(&table("embedding", "roberta")).await;
    let expected = expected("roberta");
    let texts: Vec<_> = expected.as_object().unwrap().keys().cloned().collect();
    let raw = async |texts| {
        server
            .client()
            .embed(EmbedRequest {
                texts,
                normalize: Some(false),
                overflow: Overflow::Truncate.into(),
                ..Default::default()
            })
            .await
            .unwrap()
            .into_inner()
            .embeddings
    };
    for (text, embedding) in texts.iter().zip(raw(texts.clone()).await) {
        assert!(
            furthest(&embedding.values, &list(&expected[text])) < 3e-3
                && cosine(&embedding.values, &list(&expected[text])) > 0.999_999
        );
        assert_eq!((embedding.truncated, embedding.tokens == 128), (text.len() > 500, text.len() > 500));
        for same in [text.clone(), text.nfd().collect(), format!(" {text}\r\n")] {
            assert!(furthest(&raw(vec![same]).await[0].values, &embedding.values) < 1e-5);
        }
    }
}

#[tokio::test]
async fn a_long_text_follows_its_overflow_mode() {
    let server = Server::start(&table("embedding", "roberta")).await;
    let text: String = "저는 백엔드 개발자입니다. 결제 시스템을 만들었습니다.\n".repeat(20).nfd().collect();
    refused(server.embed(&["짧은 글", &text], Overflow::Reject).await, Code::InvalidArgument, &["text 1", "128"]);
    let split = server.embed(&[&text], Overflow::Split).await.unwrap().remove(0);
    let passages: Vec<_> = split.passages.iter().map(|passage| between(&text, passage.start, passage.end)).collect();
    assert!(
        passages.len() > 3
            && passages.iter().all(|passage| passage.ends_with('.'))
            && letters(&passages.concat()) == letters(&text)
    );
    let request = EmbedRequest {
        texts: passages,
        normalize: Some(false),
        overflow: Overflow::Reject.into(),
        ..Default::default()
    };
    let mut mean = vec![0.0; 64];
    for (alone, passage) in
        server.client().embed(request).await.unwrap().into_inner().embeddings.iter().zip(&split.passages)
    {
        assert!(cosine(&alone.values, &passage.values) > 0.999_999);
        mean.iter_mut().zip(&alone.values).for_each(|(mean, value)| *mean += value * alone.tokens as f32);
    }
    let average = server.embed(&[&text], Overflow::Average).await.unwrap().remove(0);
    assert!(
        cosine(&mean, &average.values) > 0.999_999 && average.values == split.values && average.passages.is_empty()
    );
    assert!((average.values.iter().map(|value| value * value).sum::<f32>() - 1.0).abs() < 1e-5);

    assert_eq!(server.embed(&[&text], Overflow::Unspecified).await.unwrap(), [average]);

    let huge = text.repeat(10_000);
    assert_eq!(
        server.embed(&[&huge], Overflow::Truncate).await.unwrap(),
        server.embed(&[&text], Overflow::Truncate).await.unwrap()
    );
    refused(server.embed(&[&huge], Overflow::Split).await, Code::InvalidArgument, &["`limits.passages` is 16384"]);
    refused(
        server.embed(&[""; 2049], Overflow::Unspecified).await,
        Code::InvalidArgument,
        &["2049", "`limits.texts` is 2048"],
    );
}

/// Ties share their mean rank.
fn centred_ranks(values: &[f32]) -> Vec<f32> {
    let rank = |value: &f32| values.iter().map(|other| value.total_cmp(other) as i32).sum::<i32>() as f32;
    values.iter().map(rank).collect()
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn korsts_vectors_and_correlation_match_sentence_transformers() {
    let server = Server::start(MINILM).await;
    let expected = expected("sentences");
    let file = std::fs::read_to_string(data("text/korsts-test.tsv")).unwrap();
    let column = |index| file.lines().skip(1).map(|line| line.split('\t').nth(index).unwrap()).collect::<Vec<_>>();
    let first = server.embed(&column(5), Overflow::Truncate).await.unwrap();
    let second = server.embed(&column(6), Overflow::Truncate).await.unwrap();
    for (row, vector) in expected["vectors"].as_object().unwrap() {
        assert!(cosine(&first[row.parse::<usize>().unwrap()].values, &list(vector)) >= 0.9999);
    }
    let cosines: Vec<_> = first.iter().zip(&second).map(|(a, b)| cosine(&a.values, &b.values) as f32).collect();
    let scores: Vec<f32> = column(4).iter().map(|score| score.parse().unwrap()).collect();
    let spearman = cosine(&centred_ranks(&cosines), &centred_ranks(&scores));
    println!("Spearman {spearman}, and the reference's {}", expected["spearman"]);
    assert!((spearman - expected["spearman"].as_f64().unwrap()).abs() <= 0.001);

    let text = column(5)[..100].join(" ");
    let passages = server.embed(&[&text], Overflow::Split).await.unwrap().remove(0).passages;
    assert!(
        passages.len() > 5 && passages.iter().all(|passage| between(&text, passage.start, passage.end).ends_with('.'))
    );
}
