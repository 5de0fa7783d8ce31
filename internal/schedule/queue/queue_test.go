package queue

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

var errFailed = errors.New("failed")

// step is what one run does.
type step struct {
	takes, next time.Duration
	err         error
}

func TestWhenAKeyRuns(t *testing.T) {
	const s = time.Second
	type requests = map[time.Duration]func(*Queue[string], string)
	add, now := (*Queue[string]).Add, (*Queue[string]).RunNow
	after := func(delay time.Duration) func(*Queue[string], string) {
		return func(q *Queue[string], key string) { q.RunAfter(key, delay) }
	}
	fail, slow := step{err: errFailed}, step{takes: 5 * s, next: Never}
	for name, c := range map[string]struct {
		steps    []step   // later runs succeed, and ask for no other
		requests requests // beside an Add at 0
		want     []int    // the seconds at which runs begin
	}{
		"as each run asks":                  {[]step{{next: 3 * s}, {takes: s}}, nil, []int{0, 3, 4}},
		"again after it has left":           {nil, requests{9 * s: add}, []int{0, 9}},
		"early for a request":               {[]step{{next: 60 * s}}, requests{s: add}, []int{0, 1}},
		"once for requests during a run":    {[]step{slow}, requests{s: add, 2 * s: now, 3 * s: add}, []int{0, 5}},
		"for an Add during a run":           {[]step{slow}, requests{s: add}, []int{0, 5}},
		"after a delay asked during a run":  {[]step{slow}, requests{s: after(9 * s)}, []int{0, 10}},
		"at the earliest of several delays": {nil, requests{s: after(9 * s), 2 * s: after(3 * s), 3 * s: after(20 * s)}, []int{0, 5}},
		"not for a delay of Never":          {nil, requests{s: after(Never)}, []int{0}},
		"with a backoff up to its bound":    {[]step{fail, fail, fail, fail}, nil, []int{0, 2, 6, 14, 22}},
		"with a backoff that was reset":     {[]step{fail, fail, {next: s}, fail}, nil, []int{0, 2, 6, 7, 9}},
		"with a backoff that the run caps":  {[]step{fail, {next: 3 * s, err: errFailed}, {next: Never, err: errFailed}}, nil, []int{0, 2, 5, 13}},
		"not for an Add during a backoff":   {[]step{fail}, requests{s: add}, []int{0, 2}},
		"not for an Add during a failure":   {[]step{{takes: 5 * s, err: errFailed}}, requests{s: add}, []int{0, 7}},
		"for RunNow during a backoff":       {[]step{fail, fail}, requests{s: now}, []int{0, 1, 5}},
		"for RunNow during a failure":       {[]step{{takes: 5 * s, err: errFailed}}, requests{s: now}, []int{0, 5}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var got []int
				began := time.Now()
				q := New(Config[string]{MinBackoff: 2 * s, MaxBackoff: 8 * s, Run: func(context.Context, string) (time.Duration, error) {
					got = append(got, int(time.Since(began)/s))
					if len(got) > len(c.steps) {
						return Never, nil
					}
					step := c.steps[len(got)-1]
					time.Sleep(step.takes)
					return step.next, step.err
				}})
				ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
				defer cancel()
				q.Start(ctx)
				q.Add("key")
				for at, request := range c.requests {
					time.AfterFunc(at, func() { request(q, "key") })
				}
				q.Wait()
				if !slices.Equal(got, c.want) || len(q.items) > 0 {
					t.Errorf("ran at %v, want %v; %d keys are left", got, c.want, len(q.items))
				}
			})
		})
	}
}

func TestAGroupThatHangsDelaysNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hung, done atomic.Int32
		release := make(chan struct{})
		q := New(Config[string]{Limit: 2, Group: func(key string) string { return key[:1] }, Run: func(_ context.Context, key string) (time.Duration, error) {
			if key[0] == 'a' || key == "b1" {
				hung.Add(1)
				<-release
			}
			done.Add(1)
			return Never, nil
		}})
		q.Start(t.Context())
		for _, key := range []string{"a1", "a2", "a3", "a4", "b1", "b2", "b3", "b4"} {
			q.Add(key)
		}
		synctest.Wait()
		if hung.Load() != 3 || done.Load() != 3 {
			t.Errorf("%d runs hang and %d are done, want 3 and 3", hung.Load(), done.Load())
		}
		close(release)
		synctest.Wait()
		if done.Load() != 8 {
			t.Errorf("%d runs are done, want 8", done.Load())
		}
	})
}

func TestRunsHappenOnlyBetweenStartAndTheEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var begun, ended atomic.Int32
		q := New(Config[int]{
			Limit:     1,
			OnFailure: func(int, error, time.Duration) { t.Error("the end was reported as a failure") },
			Run: func(ctx context.Context, _ int) (time.Duration, error) {
				begun.Add(1)
				<-ctx.Done()
				time.Sleep(time.Second)
				ended.Add(1)
				return 0, ctx.Err()
			},
		})
		q.Add(1)
		q.Add(2)
		time.Sleep(time.Hour)
		if begun.Load() != 0 {
			t.Error("a run began before Start")
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		q.Start(ctx)
		q.Wait()
		if ended.Load() != 1 {
			t.Error("Wait returned before the run")
		}
		q.RunNow(3)
		time.Sleep(time.Hour)
		if begun.Load() != 1 {
			t.Errorf("%d runs began, want 1", begun.Load())
		}
	})
}

func TestConcurrentRequestsAreNeitherLostNorOverlapping(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requested, seen, running atomic.Int32
		q := New(Config[int]{Run: func(context.Context, int) (time.Duration, error) {
			if running.Add(1) > 1 {
				t.Error("two runs overlap")
			}
			defer running.Add(-1)
			seen.Store(requested.Load())
			return Never, nil
		}})
		q.Start(t.Context())
		var callers sync.WaitGroup
		for _, request := range []func(int){q.Add, q.Add, q.RunNow, q.RunNow} {
			callers.Go(func() {
				for range 5000 {
					requested.Add(1)
					request(0)
				}
			})
		}
		callers.Wait()
		synctest.Wait()
		if seen.Load() != requested.Load() {
			t.Errorf("the last run saw %d of %d requests", seen.Load(), requested.Load())
		}
	})
}
