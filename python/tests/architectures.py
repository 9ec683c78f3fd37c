"""Tiny models of many architectures, with seeded random weights, and an input for each."""

from dataclasses import dataclass, field

import torch
import transformers

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = TOKENS | ENCODER
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = ENCODER | {"image_size": 16, "patch_size": 8}
T5 = TOKENS | {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
BART = TOKENS | {"d_model": 32, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
WAVE = TEXT | {"conv_dim": [16, 16], "conv_stride": [4, 4], "conv_kernel": [8, 8], "num_conv_pos_embedding_groups": 4}
MAMBA = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
IMAGE_TOKEN = 95


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


IDS = torch.arange(5, 21).view(2, 8)
WORDS = {"input_ids": IDS}
TRANSLATION = WORDS | {"decoder_input_ids": IDS}
PIXELS = {"pixel_values": seeded(2, 3, 16, 16)}
# An image of four patches takes the place of four tokens.
CAPTIONED = PIXELS | {"input_ids": torch.cat([torch.full((2, 4), IMAGE_TOKEN), IDS], 1)}
SAMPLES = {"input_values": seeded(2, 800)}


@dataclass
class Architecture:
    family: str
    class_name: str
    config: dict
    inputs: dict = field(default_factory=lambda: WORDS)

    @property
    def model_class(self):
        return getattr(transformers, self.class_name)

    def make(self, seed):
        """Every weight is disturbed, since norms and biases start equal in all models."""
        torch.manual_seed(seed)
        config = {key: dict(value) if isinstance(value, dict) else value for key, value in self.config.items()}
        model = self.model_class(self.model_class.config_class(**config)).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(0.02 * torch.randn_like(parameter))
        if model.can_generate():
            model.generation_config.update(do_sample=True, top_k=7, max_new_tokens=5)
        return model

    def output_of(self, model):
        inputs = {key: each.to(model.dtype) if each.is_floating_point() else each for key, each in self.inputs.items()}
        # A masked autoencoder hides patches at random.
        torch.manual_seed(0)
        with torch.no_grad():
            return model(**inputs)[0]


def family(name, inputs=WORDS, **configs):
    return [Architecture(name, class_name, config, inputs) for class_name, config in configs.items()]


def captioner(vision_type, **more):
    parts = {"text_config": DECODER | {"model_type": "llama"}, "vision_config": VISION | {"model_type": vision_type}}
    return parts | {"image_token_index": IMAGE_TOKEN} | more


TOWERS = {"text_config": TEXT, "vision_config": VISION}
ARCHITECTURES = [
    *family(
        "dense",
        LlamaForCausalLM=DECODER,
        MistralForCausalLM=DECODER,
        Qwen2ForCausalLM=DECODER | {"tie_word_embeddings": True},
        Qwen3ForCausalLM=DECODER,
        Gemma2ForCausalLM=DECODER,
        Gemma3ForCausalLM=DECODER,
        Phi3ForCausalLM=DECODER,
        Olmo2ForCausalLM=DECODER,
        GPT2LMHeadModel=TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4},
        GPTNeoXForCausalLM=TEXT,
        OPTForCausalLM=TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 16},
        BloomForCausalLM=TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4},
        FalconForCausalLM=TEXT,
        BertForMaskedLM=TEXT,
        RobertaForSequenceClassification=TEXT,
        DebertaV2ForMaskedLM=TEXT,
        AlbertForMaskedLM=TEXT | {"embedding_size": 16},
        ModernBertForMaskedLM=TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    ),
    *family(
        "mixture of experts",
        MixtralForCausalLM=DECODER | {"num_local_experts": 4},
        Qwen2MoeForCausalLM=EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
        Qwen3MoeForCausalLM=EXPERTS | {"num_experts": 12},
        OlmoeForCausalLM=DECODER | {"num_experts": 4, "num_experts_per_tok": 2},
        GraniteMoeForCausalLM=DECODER | {"num_local_experts": 4},
        PhimoeForCausalLM=DECODER | {"num_local_experts": 4},
        GptOssForCausalLM=DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
        DeepseekV3ForCausalLM=EXPERTS | LATENT | ROUTED | {"num_key_value_heads": 4},
    ),
    *family(
        "encoder-decoder",
        TRANSLATION,
        T5ForConditionalGeneration=T5,
        MT5ForConditionalGeneration=T5,
        BartForConditionalGeneration=BART,
        MarianMTModel=BART,
        PegasusForConditionalGeneration=BART,
        M2M100ForConditionalGeneration=BART,
    ),
    *family(
        "vision-language",
        CAPTIONED,
        LlavaForConditionalGeneration=captioner("clip_vision_model"),
        VipLlavaForConditionalGeneration=captioner("clip_vision_model", vision_feature_layers=[-1, -2]),
        Gemma3ForConditionalGeneration=TOWERS
        | {"text_config": DECODER, "mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN},
    ),
    *family("vision-language", WORDS | PIXELS, CLIPModel=TOWERS, SiglipModel=TOWERS),
    *family(
        "vision",
        PIXELS,
        ViTForImageClassification=VISION,
        Dinov2Model=VISION,
        ViTMAEModel=VISION,
        ResNetForImageClassification={"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        ConvNextModel={"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
    *family(
        "state space",
        MambaForCausalLM=MAMBA,
        FalconMambaForCausalLM=MAMBA,
        Mamba2ForCausalLM=MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
        JambaForCausalLM=DECODER
        | {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        RwkvForCausalLM=TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 0},
    ),
    *family("audio", SAMPLES, Wav2Vec2ForCTC=WAVE, HubertModel=WAVE, WavLMModel=WAVE),
    *family(
        "audio",
        {"input_features": seeded(2, 8, 16), "decoder_input_ids": IDS},
        WhisperForConditionalGeneration=BART
        | {"num_mel_bins": 8, "max_source_positions": 8, "begin_suppress_tokens": [3]},
    ),
    *family(
        "audio",
        {"input_values": seeded(2, 32, 32)},
        ASTForAudioClassification=ENCODER | {"max_length": 32, "num_mel_bins": 32},
    ),
]
