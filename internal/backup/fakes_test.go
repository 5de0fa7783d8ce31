package backup

import (
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/local"
	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// recorder notes when the fakes are called, and lets a test make a call fail or hang. A call has a name such as
// "read db" or "prune".
type recorder struct {
	mu    sync.Mutex
	times map[string][]time.Time
	hooks map[string]func(context.Context) error
}

func (r *recorder) call(ctx context.Context, name string) error {
	r.mu.Lock()
	r.times[name] = append(r.times[name], time.Now())
	hook := r.hooks[name]
	r.mu.Unlock()
	if hook != nil {
		return hook(ctx)
	}
	return ctx.Err()
}

func (r *recorder) on(name string, hook func(context.Context) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hooks[name] = hook
}

func (r *recorder) fail(name string, err error) {
	r.on(name, func(context.Context) error { return err })
}

func (r *recorder) hang(name string) {
	r.on(name, func(ctx context.Context) error {
		<-ctx.Done()
		return ctx.Err()
	})
}

func (r *recorder) since(name string, t time.Time) (delays []time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, at := range r.times[name] {
		if !at.Before(t) {
			delays = append(delays, at.Sub(t))
		}
	}
	return delays
}

// fakeRepository keeps snapshots in memory. The data of a volume is its ID.
type fakeRepository struct {
	repository // It is nil: the calls that read single files are tested with restic itself.

	calls *recorder

	mu        sync.Mutex
	exists    bool
	saved     int
	snapshots []restic.Snapshot
	files     map[string][]byte // by the ID of a snapshot
	stalled   map[string]func() // what the last save of each volume's data was told to call when it stalls
}

func (*fakeRepository) Version(context.Context) (string, error) { return "0.18.0", nil }
func (*fakeRepository) DropOwnLocks(context.Context) error      { return nil }
func (*fakeRepository) Stall() error                            { return nil }
func (r *fakeRepository) Prune(ctx context.Context) error       { return r.calls.call(ctx, "prune") }
func (r *fakeRepository) Check(ctx context.Context) error       { return r.calls.call(ctx, "check") }

func (r *fakeRepository) Reindex(ctx context.Context, _ time.Duration) error {
	return r.calls.call(ctx, "reindex")
}

func (r *fakeRepository) Init(context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.exists = true
	return nil
}

func (r *fakeRepository) Snapshots(ctx context.Context, _ string) ([]restic.Snapshot, error) {
	if err := r.calls.call(ctx, "list"); err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.exists {
		return nil, restic.ErrNoRepository
	}
	return slices.Clone(r.snapshots), nil
}

func (r *fakeRepository) Save(ctx context.Context, s restic.Saving) (id string, bytes int64, err error) {
	content := []byte(s.Host)
	if s.Host == sealHost {
		if content, err = os.ReadFile(s.Path); err != nil {
			return "", 0, err
		}
	}
	r.mu.Lock()
	r.stalled[nameOf(s.Host)] = s.Stalled
	r.mu.Unlock()
	if err := r.calls.call(ctx, "save "+nameOf(s.Host)); err != nil {
		return "", 0, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.saved++
	id = fmt.Sprint(r.saved)
	r.snapshots, r.files[id] = append(r.snapshots, restic.Snapshot{ID: id, Tags: s.Tags}), content
	return id, int64(len(content)), nil
}

func (r *fakeRepository) Restore(ctx context.Context, _, _ string, _ restic.Reading) error {
	return r.calls.call(ctx, "restore")
}

func (r *fakeRepository) Dump(ctx context.Context, id, name string, w io.Writer, how restic.Reading) error {
	if err := r.calls.call(ctx, "dump"); err != nil {
		return err
	}
	content, _ := r.ReadFile(ctx, id, name, how)
	_, err := w.Write(content)
	return err
}

func (r *fakeRepository) ReadFile(_ context.Context, id, _ string, _ restic.Reading) ([]byte, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.files[id], nil
}

func (r *fakeRepository) Forget(ctx context.Context, ids []string, _ time.Duration) error {
	if err := r.calls.call(ctx, "forget"); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.snapshots = slices.DeleteFunc(r.snapshots, func(s restic.Snapshot) bool { return slices.Contains(ids, s.ID) })
	return nil
}

// fakeNode has raw block volumes. The tests restore none, so Storage's methods for that are left nil.
type fakeNode struct {
	Storage
	calls *recorder

	mu      sync.Mutex
	records map[string]*state.Volume // nil for a volume that was deleted
}

func idOf(name string) string { return name + "@n1" }
func nameOf(id string) string { return strings.TrimSuffix(id, "@n1") }

func (*fakeNode) HasVolumes() bool                                     { return true }
func (*fakeNode) HasLostData(string) bool                              { return false }
func (*fakeNode) Initialise(context.Context)                           {}
func (*fakeNode) Holder(context.Context, string) (string, bool, error) { return "", false, nil }

func (n *fakeNode) Record(id string) *state.Volume {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.records[id]
}

func (n *fakeNode) Scheduled() map[string]*state.Volume {
	n.mu.Lock()
	defer n.mu.Unlock()
	scheduled := maps.Clone(n.records)
	maps.DeleteFunc(scheduled, func(_ string, rec *state.Volume) bool { return rec == nil || len(volume.BackupScheduleOf(rec)) == 0 })
	return scheduled
}

func (n *fakeNode) Standings(ids []string) map[string]local.Standing {
	standings := map[string]local.Standing{}
	for _, id := range ids {
		standings[id] = local.Here
		if n.Record(id) == nil {
			standings[id] = local.Gone
		}
	}
	return standings
}

func (n *fakeNode) Read(ctx context.Context, from volume.Source, read func(context.Context, local.Input) error) error {
	if err := n.calls.call(ctx, "read "+nameOf(from.Volume)); err != nil {
		return err
	}
	n.mu.Lock()
	still := local.Input{Record: *n.records[from.Volume], At: time.Now(), Content: volume.Content{Image: true}}
	n.mu.Unlock()
	if err := read(ctx, still); err != nil {
		return err
	}
	return n.calls.call(ctx, "check "+nameOf(from.Volume))
}

func (n *fakeNode) Verify(ctx context.Context, kept *state.Volume, b volume.Backup, from transfer.Restorer) error {
	if err := n.calls.call(ctx, "verify "+kept.Name); err != nil {
		return err
	}
	var data strings.Builder
	if err := from.RestoreImage(ctx, b, &data); err != nil {
		return err
	}
	if data.String() != idOf(kept.Name) {
		return fmt.Errorf("the backup of %s holds %q", kept.Name, data.String())
	}
	return nil
}

// fixture is a service with its fakes. The clock of synctest starts at midnight.
type fixture struct {
	t       *testing.T
	calls   *recorder
	node    *fakeNode
	repo    *fakeRepository
	dataDir string
	service *Service
	stop    func()
}

func withService(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		calls := &recorder{times: map[string][]time.Time{}, hooks: map[string]func(context.Context) error{}}
		f := &fixture{
			t: t, calls: calls, dataDir: t.TempDir(), node: &fakeNode{calls: calls, records: map[string]*state.Volume{}},
			repo: &fakeRepository{calls: calls, files: map[string][]byte{}, stalled: map[string]func(){}},
		}
		f.start()
		defer func() { f.stop() }()
		test(t, f)
	})
}

func (f *fixture) start() {
	ctx, cancel := context.WithCancel(f.t.Context())
	f.service = newService(ctx, Config{
		Restic: restic.Config{Location: "fake:repository"}, DataDir: f.dataDir, Node: "n1", Installation: "ours",
		Volumes: f.node, Storage: f.node, Peers: f.node, Log: hclog.NewNullLogger(),
	}, f.repo)
	f.stop = func() {
		cancel()
		f.service.Wait()
	}
	f.service.Start()
	synctest.Wait()
}

func (f *fixture) restart() {
	f.stop()
	f.start()
}

// record returns that of a volume which is past its warm-up.
func record(name, schedule, verifyInterval string) *state.Volume {
	return &state.Volume{
		Meta: state.Meta{BornOn: "n1"}, ID: name, Name: name, Phase: state.Ready,
		Mutable: map[string]string{volume.BackupScheduleKey: schedule, volume.VerifyIntervalKey: verifyInterval},
	}
}

// put creates or modifies a volume, or deletes it if rec is nil.
func (f *fixture) put(name string, rec *state.Volume) {
	f.node.mu.Lock()
	f.node.records[idOf(name)] = rec
	f.node.mu.Unlock()
	f.service.Changed(idOf(name), false)
	synctest.Wait()
}

func (f *fixture) schedule(name, text string) { f.put(name, record(name, text, "none")) }

func (f *fixture) backUp(name string) error {
	_, err := f.service.Create(f.t.Context(), volume.Source{Volume: idOf(name)}, nil)
	synctest.Wait()
	return err
}

func (f *fixture) status(name string) volume.BackupStatus {
	synctest.Wait()
	return f.service.Status(idOf(name), f.node.Record(idOf(name)))
}

// wantCalls lets time pass, and checks when a call was made meanwhile or at its beginning.
func (f *fixture) wantCalls(name string, during time.Duration, want ...time.Duration) {
	f.t.Helper()
	began := time.Now()
	time.Sleep(during)
	synctest.Wait()
	if got := f.calls.since(name, began); !slices.Equal(got, want) {
		f.t.Errorf("%q was called after %v, want %v", name, got, want)
	}
}

// wantBackups checks the dates of a volume's backups, oldest first, each given as a day of the month and an hour.
func (f *fixture) wantBackups(name string, want ...string) {
	f.t.Helper()
	synctest.Wait()
	list, err := f.service.List(f.t.Context(), false)
	var got []string
	for _, b := range list {
		if b.VolumeName == name {
			got = append(got, b.Created.UTC().Format("2 15h"))
		}
	}
	if err != nil || !slices.Equal(got, want) {
		f.t.Errorf("%s has the backups %q (%v), want %q", name, got, err, want)
	}
}

func (f *fixture) wantProblems(count int) {
	f.t.Helper()
	synctest.Wait()
	if got := f.service.Problems(); len(got) != count {
		f.t.Errorf("the repository has the problems %v, want %d", got, count)
	}
}
