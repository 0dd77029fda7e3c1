"""The flags of `vllm serve` 0.26 that set nothing in Culet, by reason, with a few that older scripts still pass.

name          a switch, which also has a --no- form
name=         takes a value
name+         takes one value or more
name/n=       has the short form -n
name=a|b      in REFUSED: these values are harmless, as is a switch's --no- form
"""

NOTHING_TO_DO = {
    "tool calls and reasoning are always parsed": "enable-auto-tool-choice reasoning-config=",
    "no code of a checkpoint's is run": "trust-remote-code code-revision= model-impl=",
    "Culet chooses its own kernels and graphs": """
        attention-backend= attention-config/ac= compilation-config/cc= kernel-config= optimization-level/O=
        performance-mode= cudagraph-capture-sizes+ max-cudagraph-capture-size= max-seq-len-to-capture= ir-op-priority=
        moe-backend= linear-backend= enable-flashinfer-autotune enable-bf16x3-router-gemm disable-cascade-attn
        override-attention-dtype= use-fp64-gumbel jit-monitor-mode= jit-monitor-verbose guided-decoding-backend=
    """,
    "the scheduler always works in chunks and ahead of the GPU": """
        enable-chunked-prefill async-scheduling max-num-scheduled-tokens= max-num-partial-prefills=
        max-long-partial-prefills= long-prefill-token-threshold= scheduler-reserve-full-isl watermark=
        prefill-schedule-interval= stream-interval= num-scheduler-steps= kv-sharing-fast-prefill
    """,
    "Culet lays out its own memory": """
        block-size= prefix-match-unit= prefix-caching-hash-algo= disable-hybrid-kv-cache-manager swap-space=
        enable-cumem-allocator kv-offloading-backend= offload-backend= cpu-offload-params+ offload-params+
        offload-num-in-group= offload-prefetch-step=
    """,
    "Culet has one loader": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size= ignore-patterns+
        model-loader-extra-config= use-tqdm-on-load pt-load-map-location= max-parallel-loading-workers=
        allow-deprecated-quantization
    """,
    "Culet has one way to use several GPUs": """
        enable-ep-weight-filter enable-elastic-ep enable-eplb eplb-config= all2all-backend=
        expert-placement-strategy= disable-custom-all-reduce master-addr= master-port= distributed-timeout-seconds=
        cpu-distributed-timeout-seconds= dcp-comm-backend= dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=
        data-parallel-address/dpa= data-parallel-rpc-port/dpp= data-parallel-supervisor-port=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold=
        disable-nccl-for-dp-synchronization enable-dbo ubatch-size= dbo-decode-token-threshold=
        dbo-prefill-token-threshold= ray-workers-use-nsight aggregate-engine-logging
    """,
    "Culet has one way to prepare and encode media": """
        media-io-kwargs= mm-processor-cache-gb= mm-processor-cache-type= mm-shm-cache-max-object-size-mb=
        mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path=
        mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin= interleave-mm-strings skip-mm-profiling
        video-pruning-rate= mm-tensor-ipc= mm-ipc-gpu-memory-gb= disable-chunked-mm-input
    """,
    "it is for other kinds of model": """
        mamba-backend= mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode=
        enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds= gdn-prefill-backend= pooler-config=
        enable-flash-late-interaction diffusion-config/dc=
    """,
    "no LoRA adapter is loaded": """
        max-loras= max-lora-rank= lora-dtype= max-cpu-loras= fully-sharded-loras lora-target-modules+
        enable-tower-connector-lora specialize-active-lora enable-mixed-moe-lora-format enable-moe-shared-loras
    """,
    "Culet has one log and one set of metrics, without prompts": """
        uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= log-config-file= max-log-len=
        enable-log-requests disable-log-requests enable-log-outputs enable-log-deltas log-error-stack
        enable-logging-iteration-details show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample=
        cudagraph-metrics enable-mfu-metrics enable-layerwise-nvtx-tracing fail-on-environ-validation
    """,
    "usage always counts cached tokens": "enable-prompt-tokens-details",
    "it tunes vLLM's own front end": """
        api-server-count/asc= renderer-num-workers= disable-frontend-multiprocessing h11-max-incomplete-event-size=
        h11-max-header-count= disable-fastapi-docs enable-offline-docs chat-template-content-format=
        fingerprint-value=
    """,
}

REFUSED = {
    "use --tensor-parallel-size or --data-parallel-size, and choose GPUs with CUDA_VISIBLE_DEVICES": """
        pipeline-parallel-size/pp=1 data-parallel-size-local/dpl=1
        decode-context-parallel-size/dcp=1 prefill-context-parallel-size/pcp=1 nnodes/n=1 node-rank/r=0 device-ids=0
        data-parallel-rank/dpn=0 data-parallel-start-rank/dpr=0 data-parallel-hybrid-lb/dph
        data-parallel-external-lb/dpe data-parallel-multi-port-external-lb/dpm headless
    """,
    "Culet parses only Gemma 4's tool calls and reasoning": "tool-call-parser=gemma4 reasoning-parser=gemma4",
    "Culet has no LoRA; merge the adapter into the checkpoint": "enable-lora lora-modules+ default-mm-loras=",
    "Culet loads no plug-ins or outside tools": """
        tool-parser-plugin= reasoning-parser-plugin= io-processor-plugin= logits-processors+ middleware= tool-server=
        worker-cls=auto worker-extension-cls= scheduler-cls= model-class-overrides={} additional-config={}
    """,
    "Culet speaks plain HTTP over TCP; put a proxy such as nginx in front": """
        ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh uds= root-path=/ grpc
        enable-request-id-headers
    """,
    "Culet only generates text, from text or token ids": """
        runner=auto|generate task=auto|generate convert=auto|none enable-prompt-embeds enable-mm-embeds mm-encoder-only
        skip-tokenizer-init tokens-only
    """,
    "Culet takes a model as its own files describe it; edit them in a copy of its folder": """
        hf-overrides={} hf-config-path= config-format=auto|hf tokenizer-mode=auto|hf|slow disable-sliding-window
    """,
    "--quantization and --kv-cache-dtype have no further settings": """
        quantization-config= calculate-kv-scales kv-cache-dtype-skip-layers+
    """,
    "the KV cache is sized by --kv-cache-memory-bytes": "num-gpu-blocks-override=",
    "Culet neither offloads nor transfers layers or the KV cache; --quantization and --kv-cache-dtype save memory": """
        cpu-offload-gb=0 offload-group-size=0 kv-offloading-size=0 kv-transfer-config= kv-events-config=
        ec-transfer-config= weight-transfer-config= enable-sleep-mode
    """,
    "Culet serves requests in order of arrival": "scheduling-policy=fcfs",
    "Culet's replies have one form, which only a request's own fields change": """
        response-role=assistant logprobs-mode=raw_logprobs return-tokens-as-token-ids enable-force-include-usage
        enable-return-routed-experts enable-per-request-metrics fingerprint-mode=none
        exclude-tools-when-tool-choice-none
    """,
    "a request cannot bring a template; give the server one with --chat-template": "trust-request-chat-template",
    "Culet's grammars have no settings": "structured-outputs-config={}",
    "Culet has no such route; /metrics and /tokenize may serve": """
        enable-server-load-tracking enable-tokenizer-info-endpoint
    """,
    "Culet sends no traces and has no profiler route": """
        otlp-traces-endpoint= collect-detailed-traces+ profiler-config=
    """,
    "Culet does not pin its processes; start it under numactl": "numa-bind numa-bind-nodes+ numa-bind-cpus+",
}

# Values of flags that Culet honours, and what each comes to.
SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"float": "float32"},
    "distributed_executor_backend": {"uni": "mp"},
    "kv_cache_dtype": {"bfloat16": "auto"},
    "load_format": dict.fromkeys(["hf", "fastsafetensors", "instanttensor", "runai_streamer"], "auto"),
    # Those that come to None only say what the checkpoint holds, which Culet reads from its tensors.
    "quantization": {"fp8_per_channel": "fp8"}
    | dict.fromkeys(["compressed-tensors", "modelopt", "modelopt_fp4", "modelopt_mixed", "gguf", "None"]),
}

# Settings that Culet serves in another way, with a warning: the value that it takes, and why.
_ONLY_BFLOAT16 = ("auto", "Culet computes in bfloat16, which has the same size and does not overflow on Gemma")
STAND_INS = {
    ("dtype", "half"): _ONLY_BFLOAT16,
    ("dtype", "float16"): _ONLY_BFLOAT16,
    ("kv_cache_dtype", "float16"): _ONLY_BFLOAT16,
}
