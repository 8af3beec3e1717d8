// Lets Python call llama.cpp's own fitting and accounting, which its wheel lacks.
#include "fit.cpp"
#include "json.cpp"

// What that file needs from the rest of its library.
llama_model* common_model_load(const std::vector<std::string>& paths, const llama_model_params& params) {
    return llama_model_load_from_file(paths[0].c_str(), params);
}
int common_log_get_verbosity_thold() { return -1; }
bool common_log_get_jsonl() { return false; }

// Writes two numbers for each GPU: the bytes of its weights, and all its bytes.
extern "C" void account(const char* path, llama_model_params* model, llama_context_params* context, size_t* out) {
    std::vector<ggml_backend_dev_t> devices;
    uint32_t unused = 0;
    const auto taken = common_get_device_memory_data({path}, model, context, devices, unused, unused, unused, unused, GGML_LOG_LEVEL_ERROR);
    for (size_t n = 0; n < devices.size(); n++) {
        const size_t card = std::stoul(ggml_backend_dev_name(devices[n]) + std::string("Pretend").size());
        out[2 * card] = taken[n].model;
        out[2 * card + 1] = taken[n].model + taken[n].context + taken[n].compute;
    }
}

// The same, with the layers where llama-server would put them.
extern "C" void account_when_fitted(const char* path, llama_context_params* context, size_t* out) {
    llama_model_params model = llama_model_default_params();
    std::vector<float> split(llama_max_devices());
    std::vector<llama_model_tensor_buft_override> overrides(llama_max_tensor_buft_overrides());
    std::vector<size_t> margins(llama_max_devices(), size_t(1) << 30);
    common_fit_params({path}, &model, context, split.data(), overrides.data(), margins.data(), 4096, nullptr, GGML_LOG_LEVEL_ERROR);
    account(path, &model, context, out);
}
