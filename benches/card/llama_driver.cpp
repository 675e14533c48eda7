// llama.cpp, with flash attention, on the work that vivad is timed on. It prints a line of JSON for each result.
//
//   llama_driver MODEL shapes
//   llama_driver MODEL replies PREFIX QUESTION REPLY QUESTION REPLY ...
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "llama.h"

using Tokens = std::vector<llama_token>;

constexpr int BATCH = 512;
// Decode steps in one timed run, as in `vivad bench`.
constexpr int STEPS = 16;
constexpr int RUNS = 3;
constexpr int REPLIES = 8;
// Cache for each sequence's own tokens.
constexpr int MARGIN = 256;

[[noreturn]] static void fail(const char* message) {
    fprintf(stderr, "llama_driver: %s\n", message);
    exit(1);
}

template <typename Work>
static double seconds(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Context {
    llama_context* context;
    llama_memory_t memory;
    llama_batch batch = llama_batch_init(BATCH, 0, 1);

    // A unified cache holds a shared prefix once. Separate caches are faster for sequences that share nothing.
    Context(llama_model* model, int sequences, int tokens, bool unified) {
        auto options = llama_context_default_params();
        options.n_seq_max = sequences;
        options.n_ctx = tokens;
        options.kv_unified = unified;
        options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        context = llama_init_from_model(model, options);
        if (!context) fail("the context could not be made");
        memory = llama_get_memory(context);
        batch.n_tokens = 0;
    }

    ~Context() {
        llama_batch_free(batch);
        llama_free(context);
    }

    void add(llama_token token, int sequence, int position, bool wants_logits) {
        if (batch.n_tokens == BATCH) fail("the batch is full");
        const int row = batch.n_tokens++;
        batch.token[row] = token;
        batch.pos[row] = position;
        batch.n_seq_id[row] = 1;
        batch.seq_id[row][0] = sequence;
        batch.logits[row] = wants_logits;
    }

    // Runs the batch, and waits until its logits are on the host.
    void step() {
        if (llama_decode(context, batch)) fail("a step failed");
        llama_synchronize(context);
        batch.n_tokens = 0;
    }

    void prefill(const Tokens& tokens) {
        const int count = tokens.size();
        for (int position = 0; position < count; position++) {
            add(tokens[position], 0, position, position == count - 1);
            if (batch.n_tokens == BATCH || position == count - 1) step();
        }
    }

    void copy_first_sequence(int sequences) {
        for (int other = 1; other < sequences; other++) llama_memory_seq_cp(memory, 0, other, -1, -1);
    }

    void rewind(int position) { llama_memory_seq_rm(memory, -1, position, -1); }
};

static void shapes(llama_model* model, int past, const std::vector<int>& counts) {
    Context context(model, counts.back(), counts.back() * (past + MARGIN), false);
    Tokens prompt(past);
    for (int position = 0; position < past; position++) prompt[position] = 2 + position * 37 % 251;
    context.prefill(prompt);
    if (past == BATCH) {
        double best = INFINITY;
        for (int run = 0; run < RUNS; run++) {
            context.rewind(0);
            best = std::min(best, seconds([&] { context.prefill(prompt); }));
        }
        printf("{\"name\": \"llm: prefill of %d\", \"value\": %f}\n", past, past / best);
    }
    context.copy_first_sequence(counts.back());
    for (int count : counts) {
        const auto decode = [&] {
            for (int step = 0; step < STEPS; step++) {
                for (int sequence = 0; sequence < count; sequence++) context.add(prompt[0], sequence, past + step, true);
                context.step();
            }
        };
        double best = INFINITY;
        for (int run = 0; run < RUNS; run++) {
            context.rewind(past);
            best = std::min(best, seconds(decode));
        }
        printf("{\"name\": \"llm: decode of %d at %d\", \"value\": %f}\n", count, past, count * STEPS / best);
    }
}

static Tokens tokenize(const llama_model* model, const std::string& text) {
    Tokens tokens(text.size());
    const auto* vocabulary = llama_model_get_vocab(model);
    tokens.resize(llama_tokenize(vocabulary, text.data(), text.size(), tokens.data(), tokens.size(), false, true));
    return tokens;
}

struct Exchange {
    Tokens question;
    Tokens reply;
};

// Reads the questions in one step, then takes a step for each token of the replies but the last.
// The given token stands in for sampling, so llama.cpp pays for no grammar and no sampler.
static void write_replies(Context& context, int past, const std::vector<Exchange>& exchanges) {
    for (int sequence = 0; sequence < REPLIES; sequence++) {
        const Tokens& question = exchanges[sequence].question;
        for (size_t index = 0; index < question.size(); index++) {
            context.add(question[index], sequence, past + index, index + 1 == question.size());
        }
    }
    for (size_t index = 0; context.batch.n_tokens; index++) {
        context.step();
        for (int sequence = 0; sequence < REPLIES; sequence++) {
            const Exchange& exchange = exchanges[sequence];
            if (index + 1 < exchange.reply.size()) {
                context.add(exchange.reply[index], sequence, past + exchange.question.size() + index, true);
            }
        }
    }
}

static void replies(llama_model* model, const std::vector<std::string>& texts) {
    if (texts.size() % (2 * REPLIES) != 1) fail("give a prefix, then rounds of 8 questions with their replies");
    const Tokens prefix = tokenize(model, texts[0]);
    const int past = prefix.size();
    Context context(model, REPLIES, past + REPLIES * MARGIN, true);
    context.prefill(prefix);
    context.copy_first_sequence(REPLIES);
    for (auto text = texts.begin() + 1; text != texts.end();) {
        std::vector<Exchange> exchanges(REPLIES);
        size_t tokens = 0;
        for (Exchange& exchange : exchanges) {
            exchange.question = tokenize(model, *text++);
            exchange.reply = tokenize(model, *text++);
            tokens += exchange.reply.size();
        }
        context.rewind(past);
        const double ms = 1000 * seconds([&] { write_replies(context, past, exchanges); });
        printf("{\"ms\": %f, \"tokens\": %zu, \"cached_tokens\": %d}\n", ms, tokens, past);
    }
}

static void log_errors(ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char** arguments) {
    const std::string work = count > 2 ? arguments[2] : "";
    if (work != "shapes" && work != "replies") fail("give a GGUF file, then `shapes` or `replies`");
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    // llama.cpp would fall back to the CPU, and lose by far.
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU)) fail("llama.cpp found no GPU");
    auto options = llama_model_default_params();
    options.n_gpu_layers = 999;
    options.split_mode = LLAMA_SPLIT_MODE_NONE;
    llama_model* model = llama_model_load_from_file(arguments[1], options);
    if (!model) fail("the model could not be loaded");
    if (work == "shapes") {
        shapes(model, 512, {1, 8, 16, 32});
        shapes(model, 6000, {1, 8});
    } else {
        replies(model, {arguments + 3, arguments + count});
    }
    llama_model_free(model);
}
