from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from fsengine.execution.threads import limit_threads


def get_blas_thread_counts():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


def test_any_thread_can_limit_blas_and_restore_it():
    def get_limited_counts():
        with limit_threads(1):
            return get_blas_thread_counts()

    get_limited_counts()  # loads the libraries
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        original_counts = get_blas_thread_counts()
        assert get_limited_counts() == pool.submit(get_limited_counts).result() == {1}
        assert get_blas_thread_counts() == original_counts
