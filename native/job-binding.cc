// Gives JavaScript a JobQueue. src/group/job-threads.ts writes the jobs that are read here.
#include <memory>
#include <system_error>

#include "addon.h"
#include "job-queue.h"

namespace tensorswap {
namespace {

constexpr int64_t kMaxJobThreads = 64;

// A job comes as a list of numbers and a list of arrays, each read in order. That costs a fraction of reading objects.
class JobReader {
 public:
  explicit JobReader(const Napi::CallbackInfo& info)
      : env_(info.Env()),
        numbers_(ArrayArgument<double>(info, 0, "numbers", napi_float64_array, "Float64Array")),
        arrays_(info[1]) {}

  SliceJob Job() {
    SliceJob job;
    job.ticket = static_cast<int64_t>(Count());
    for (size_t left = Count(); left > 0; left--) job.checks.push_back(Chunk());
    for (size_t left = Count(); left > 0; left--) job.passes.push_back(Pass(job.terms));
    for (size_t left = Count(); left > 0; left--) job.seals.push_back(Chunk());
    return job;
  }

 private:
  double Number() {
    if (nextNumber_ == numbers_.length) throw Napi::RangeError::New(env_, "the job's numbers end too soon");
    return numbers_.data[nextNumber_++];
  }

  size_t Count(int64_t most = kMaxLength) {
    const double value = Number();
    if (value >= 0 && value <= static_cast<double>(most) && std::floor(value) == value) return value;
    throw Napi::RangeError::New(env_, "a count in the job must be an integer from 0 to " + std::to_string(most));
  }

  Span<uint8_t> Array() {
    napi_value element;
    napi_typedarray_type type;
    size_t length = 0;
    void* data = nullptr;
    if (napi_get_element(env_, arrays_, nextArray_++, &element) != napi_ok ||
        napi_get_typedarray_info(env_, element, &type, &length, &data, nullptr, nullptr) != napi_ok ||
        type != napi_uint8_array) {
      throw Napi::TypeError::New(env_, "each of the job's arrays must be a Uint8Array");
    }
    return {static_cast<uint8_t*>(data), length};
  }

  uint8_t* Within(Span<uint8_t> array, size_t at, size_t length) {
    if (at <= array.length && length <= array.length - at) return array.data + at;
    throw Napi::RangeError::New(env_, "the job needs " + std::to_string(length) + " bytes from " + std::to_string(at) +
                                          " of an array that has " + std::to_string(array.length));
  }

  // The next array, from the offset that the next number gives.
  uint8_t* Range(size_t length) {
    const auto array = Array();
    return Within(array, Count(), length);
  }

  SliceJob::Checksummed Chunk() {
    const auto array = Array();
    const size_t start = Count();
    return {Within(array, start, 0), array.length - start, Within(array, Count(), sizeof(uint32_t))};
  }

  SliceJob::Pass Pass(std::vector<Term>& terms) {
    SliceJob::Pass pass{};
    pass.count = Count();
    pass.divisor = static_cast<float>(Number());
    pass.format = static_cast<Format>(Count(kInt8));
    pass.target = Range(BytesOf(pass.format, pass.count));
    pass.termCount = Count();
    for (size_t left = pass.termCount; left > 0; left--) {
      const auto format = static_cast<Format>(Count(kInt8));
      const auto weight = static_cast<float>(Number());
      terms.push_back({Range(BytesOf(format, pass.count)), format, weight});
    }
    if (pass.format != kInt8) return pass;
    pass.owedDivisor = static_cast<float>(Number());
    pass.lost = Range(BytesOf(kF32, pass.count));
    if (Count(1) == 1) pass.owed = Range(BytesOf(kF32, pass.count));
    return pass;
  }

  const Napi::Env env_;
  const Span<double> numbers_;
  const napi_value arrays_;
  size_t nextNumber_ = 0;
  uint32_t nextArray_ = 0;
};

// For each job: its ticket, the check that failed, the checksum found, and the count and indices of non-finite passes.
Napi::Value OutcomeNumbers(Napi::Env env, const std::vector<JobOutcome>& outcomes) {
  auto numbers = Napi::Array::New(env);
  uint32_t at = 0;
  const auto push = [&](double number) { numbers.Set(at++, Napi::Number::New(env, number)); };
  for (const auto& outcome : outcomes) {
    push(outcome.ticket);
    push(outcome.failedCheck);
    push(outcome.found);
    push(outcome.nonFinite.size());
    for (const uint32_t pass : outcome.nonFinite) push(pass);
  }
  return numbers;
}

// Node would only warn of an error in `onOutcome`. It is made uncaught instead, as one in any other callback is.
void CallOnOutcome(napi_env env, napi_value onOutcome, void*, void*) {
  napi_value receiver;
  napi_value error;
  if (env == nullptr || napi_get_undefined(env, &receiver) != napi_ok) return;
  if (napi_call_function(env, receiver, onOutcome, 0, nullptr, nullptr) != napi_pending_exception) return;
  if (napi_get_and_clear_last_exception(env, &error) == napi_ok) napi_fatal_exception(env, error);
}

// startJobQueue(threads, onOutcome): { add, cancel, takeOutcomes }. The threads last as long as the calling thread.
Napi::Value StartJobQueue(const Napi::CallbackInfo& info) {
  Napi::Env env = info.Env();
  const size_t threads = CountArgument(info, 0, "threads", kMaxJobThreads);
  if (threads == 0) throw Napi::RangeError::New(env, "a job queue needs at least one thread");
  napi_threadsafe_function wake;
  if (!info[1].IsFunction() ||
      napi_create_threadsafe_function(env, info[1], nullptr, Napi::String::New(env, "tensorswap jobs"), 0, 1, nullptr,
                                      nullptr, nullptr, CallOnOutcome, &wake) != napi_ok) {
    throw Napi::TypeError::New(env, "onOutcome must be a function");
  }
  napi_unref_threadsafe_function(env, wake);
  std::shared_ptr<JobQueue> queue;
  try {
    const auto onOutcome = [wake] { napi_call_threadsafe_function(wake, nullptr, napi_tsfn_nonblocking); };
    queue = std::make_shared<JobQueue>(*BestFloatKernels(), threads, onOutcome);
  } catch (const std::system_error&) {
    napi_release_threadsafe_function(wake, napi_tsfn_abort);
    return env.Undefined();
  }
  // Hooks run last to first, so the threads have ended before `wake` is freed, and before any array is.
  env.AddCleanupHook([queue] { queue->Stop(); });

  const auto add = [queue](const Napi::CallbackInfo& info) { queue->Add(JobReader(info).Job()); };
  const auto cancel = [queue](const Napi::CallbackInfo& info) {
    const auto given = ArrayArgument<int64_t>(info, 0, "tickets", napi_bigint64_array, "BigInt64Array");
    queue->Cancel({given.data, given.data + given.length});
  };
  const auto take = [queue](const Napi::CallbackInfo& info) {
    return OutcomeNumbers(info.Env(), queue->TakeOutcomes());
  };
  auto calls = Napi::Object::New(env);
  calls.Set("add", Napi::Function::New(env, add));
  calls.Set("cancel", Napi::Function::New(env, cancel));
  calls.Set("takeOutcomes", Napi::Function::New(env, take));
  return calls;
}

}  // namespace

void RegisterJobs(Napi::Env env, Napi::Object exports) {
  if (BestFloatKernels() != nullptr) exports.Set("startJobQueue", Napi::Function::New(env, StartJobQueue));
}

}  // namespace tensorswap
