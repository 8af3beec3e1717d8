// GPUs for llama.cpp that the CPU plays. To llama.cpp each has a memory of its own.
//
// PRETEND_CARDS has their sizes in MiB, as in "24576 12288"; a negative one is integrated.
// A buffer over PRETEND_LARGEST_BUFFER bytes is refused. With -DHAS_NO_KERNELS they compute nothing.
#include <cstdlib>
#include <deque>
#include <sstream>
#include <string>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

namespace {

constexpr size_t ALIGNMENT = 64;
constexpr int FEWEST_ROWS_TO_COPY_WEIGHTS = 32; // as for CUDA

struct Card {
    std::string name;
    size_t total;
    bool is_integrated;
    size_t used = 0;
    ggml_backend_device device = {};
    ggml_backend_buffer_type memory = {};
};

std::deque<Card> cards;
ggml_backend_reg registry = {};

template <typename Owner>
Card& card_of(Owner* owner) {
    return *static_cast<Card*>(owner->context);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t memory, size_t size) {
    Card& card = card_of(memory);
    const char* largest = std::getenv("PRETEND_LARGEST_BUFFER");
    if (card.used + size > card.total || (largest != nullptr && size > std::stoull(largest))) {
        return nullptr;
    }
    card.used += size;
    void* data = std::aligned_alloc(ALIGNMENT, GGML_PAD(size, ALIGNMENT));
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(data, size);
    buffer->buft = memory;
    buffer->iface.free_buffer = [](ggml_backend_buffer_t freed) {
        card_of(freed->buft).used -= freed->size;
        std::free(freed->context);
    };
    return buffer;
}

ggml_backend_t start(ggml_backend_dev_t device, const char*) {
    static ggml_guid id = {'p', 'r', 'e', 't', 'e', 'n', 'd'};
    auto* backend = new ggml_backend{&id, {}, device, ggml_backend_cpu_init()};
    ggml_backend_cpu_set_n_threads(ggml_backend_t(backend->context), 1);
    backend->iface.get_name = [](ggml_backend_t each) { return card_of(each->device).name.c_str(); };
    backend->iface.free = [](ggml_backend_t each) {
        ggml_backend_free(ggml_backend_t(each->context));
        delete each;
    };
    backend->iface.graph_compute = [](ggml_backend_t each, ggml_cgraph* graph) {
#ifdef HAS_NO_KERNELS
        return GGML_STATUS_SUCCESS;
#else
        return ggml_backend_graph_compute(ggml_backend_t(each->context), graph);
#endif
    };
    return backend;
}

bool takes_from_the_cpu(ggml_backend_dev_t, const ggml_tensor* op) {
    const int64_t rows = op->op == GGML_OP_MUL_MAT_ID ? op->ne[2] : ggml_nrows(op);
    return op->op != GGML_OP_GET_ROWS && rows >= FEWEST_ROWS_TO_COPY_WEIGHTS;
}

void describe(Card& card) {
    using Device = ggml_backend_dev_t;
    card.memory = {{}, &card.device, &card};
    card.memory.iface.get_name = [](ggml_backend_buffer_type_t each) { return card_of(each).name.c_str(); };
    card.memory.iface.get_alignment = [](ggml_backend_buffer_type_t) { return ALIGNMENT; };
    card.memory.iface.alloc_buffer = allocate;
    card.device = {{}, &registry, &card};
    ggml_backend_device_i& does = card.device.iface;
    does.get_name = [](Device each) { return card_of(each).name.c_str(); };
    does.get_description = [](Device) { return "Pretend GPU"; };
    does.get_memory = [](Device each, size_t* free, size_t* total) {
        *total = card_of(each).total;
        *free = *total - card_of(each).used;
    };
    does.get_type = [](Device each) {
        return card_of(each).is_integrated ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    does.get_props = [](Device each, ggml_backend_dev_props* props) {
        props->name = ggml_backend_dev_name(each);
        props->description = ggml_backend_dev_description(each);
        props->type = ggml_backend_dev_type(each);
        props->caps.mmap_support = true;
        ggml_backend_dev_memory(each, &props->memory_free, &props->memory_total);
    };
    does.init_backend = start;
    does.get_buffer_type = [](Device each) { return &card_of(each).memory; };
    does.supports_op = [](Device, const ggml_tensor*) { return true; };
    does.supports_buft = [](Device each, ggml_backend_buffer_type_t memory) { return memory->device == each; };
    does.offload_op = takes_from_the_cpu;
}

} // namespace

extern "C" void plug_in() {
    const char* listed = std::getenv("PRETEND_CARDS");
    std::istringstream sizes(listed != nullptr ? listed : "4096 4096");
    for (long size = 0; sizes >> size;) {
        const std::string name = "Pretend" + std::to_string(cards.size());
        describe(cards.emplace_back(Card{name, size_t(std::abs(size)) << 20, size < 0}));
    }
    registry.api_version = GGML_BACKEND_API_VERSION;
    registry.iface.get_name = [](ggml_backend_reg_t) { return "Pretend"; };
    registry.iface.get_device_count = [](ggml_backend_reg_t) { return cards.size(); };
    registry.iface.get_device = [](ggml_backend_reg_t, size_t n) { return &cards[n].device; };
    ggml_backend_register(&registry);
}
