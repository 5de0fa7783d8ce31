package tenants

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
)

const (
	volumeID = "vol@n1"
	backupID = "backup-0123456789abcdef"
)

var (
	claimResource = corev1.SchemeGroupVersion.WithResource("persistentvolumeclaims")
	pvResource    = corev1.SchemeGroupVersion.WithResource("persistentvolumes")
	podResource   = corev1.SchemeGroupVersion.WithResource("pods")
)

// world is an API server, the drivers of n1 and n2, and an operator. The claim a/data is bound to a volume on both
// nodes, which has one scheduled snapshot. Tests change objects through the trackers, where no fault applies.
type world struct {
	*testing.T
	api     *fake.Clientset
	dynamic *dynamicfake.FakeDynamicClient
	events  *record.FakeRecorder
	cfg     Config
	stop    func()

	mu sync.Mutex
	facts
}

type facts struct {
	volumes    []*adminpb.Volume
	snapshots  []*adminpb.Snapshot
	backups    []*adminpb.VolumeBackup
	silent     []string
	repository error
	refusal    error // of a revert
	lagging    bool  // the watch of the drivers misses the snapshots that reverts take
	stale      bool  // the informers hear nothing
	diesIn     int   // the operator makes this many more calls, less one, unless it is 0
	dead       bool
	reverts    int
	lists      int
	uids       int
	subscriber func(string)
}

func inWorld(t *testing.T, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, api: fake.NewSimpleClientset(), events: record.NewFakeRecorder(1000), stop: func() {}}
		w.dynamic = dynamicfake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(),
			map[schema.GroupVersionResource]string{snapshotResource: "VolumeSnapshotList", contentResource: "VolumeSnapshotContentList"})
		react := func(action clienttesting.Action) (bool, runtime.Object, error) {
			if create, isCreate := action.(clienttesting.CreateActionImpl); isCreate {
				create.Object.(metav1.Object).SetUID(w.newUID())
			}
			err := w.call()
			return err != nil, nil, err
		}
		w.api.PrependReactor("*", "*", react)
		w.dynamic.PrependReactor("*", "*", react)
		w.cfg = Config{
			Client: w.api, Dynamic: w.dynamic, DriverName: "d", Drivers: w, Events: w.events, Log: hclog.NewNullLogger(),
			Claims: w.inform(claimResource, "PersistentVolumeClaim", &corev1.PersistentVolumeClaim{}, nil),
			Volumes: w.inform(pvResource, "PersistentVolume", &corev1.PersistentVolume{}, cache.Indexers{"handle": func(o any) ([]string, error) {
				return []string{o.(*corev1.PersistentVolume).Spec.CSI.VolumeHandle}, nil
			}}),
			Pods: w.inform(podResource, "Pod", &corev1.Pod{}, cache.Indexers{"claim": func(any) ([]string, error) { return []string{"a/data"}, nil }}),
		}
		w.volumes = []*adminpb.Volume{{Id: volumeID, Claim: "stale/name", Homes: []*adminpb.Home{{Node: "n1"}, {Node: "n2"}}}}
		w.snapshots = []*adminpb.Snapshot{{Id: "s1@n1", VolumeId: volumeID, Maker: "schedule"}}
		w.bind("a", volumeID)
		defer func() { w.stop() }()
		test(w)
	})
}

type listWatch struct{ *cache.ListWatch }

func (listWatch) IsWatchListSemanticsUnSupported() bool { return true }

func (w *world) inform(resource schema.GroupVersionResource, kind string, example runtime.Object, indexers cache.Indexers) cache.SharedIndexInformer {
	informer := cache.NewSharedIndexInformer(listWatch{&cache.ListWatch{
		ListFunc: func(metav1.ListOptions) (runtime.Object, error) {
			return w.api.Tracker().List(resource, resource.GroupVersion().WithKind(kind), "")
		},
		WatchFunc: func(metav1.ListOptions) (watch.Interface, error) {
			all, err := w.api.Tracker().Watch(resource, "")
			return watch.Filter(all, func(e watch.Event) (watch.Event, bool) { return e, !w.now().stale }), err
		},
	}}, example, 0, indexers)
	go informer.RunWithContext(w.Context())
	synctest.Wait()
	return informer
}

func (w *world) check(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) now() facts {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.facts
}

func (w *world) locked(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

// change alters the drivers' facts, tells the operator, and lets it work.
func (w *world) change(change func()) {
	w.locked(change)
	if notify := w.now().subscriber; notify != nil {
		notify(volumeID)
	}
	w.settle()
}

func (w *world) newUID() (uid types.UID) {
	w.locked(func() { w.uids++; uid = types.UID(fmt.Sprint("uid-", w.uids)) })
	return uid
}

// call fails once the operator is dead.
func (w *world) call() (err error) {
	w.locked(func() {
		if w.diesIn--; w.diesIn == 0 || w.dead {
			w.dead, err = true, status.Error(codes.Unavailable, "killed")
		}
	})
	return err
}

// start replaces the operator, and lets the new one work.
func (w *world) start(diesIn int) {
	w.stop()
	w.locked(func() { w.diesIn, w.dead = diesIn, false })
	ctx, cancel := context.WithCancel(w.Context())
	var running sync.WaitGroup
	running.Go(func() { w.check(Run(ctx, w.cfg)) })
	w.stop = func() { cancel(); running.Wait() }
	w.settle()
}

// settle lets two minutes pass, in which it binds contents as the snapshot controller would.
func (w *world) settle() {
	for range 12 {
		time.Sleep(10 * time.Second)
		synctest.Wait()
		for _, snapshot := range w.list(snapshotResource) {
			object, err := w.dynamic.Tracker().Get(contentResource, "", sourceOf(&snapshot))
			if content, _ := object.(*unstructured.Unstructured); err == nil && text(content, "spec", "volumeSnapshotRef", "uid") == "" &&
				text(content, "spec", "volumeSnapshotRef", "namespace") == snapshot.GetNamespace() {
				w.set(contentResource, content, string(snapshot.GetUID()), "spec", "volumeSnapshotRef", "uid")
				w.set(contentResource, content, text(content, "spec", "source", "snapshotHandle"), "status", "snapshotHandle")
				w.set(snapshotResource, &snapshot, content.GetName(), "status", "boundVolumeSnapshotContentName")
			}
		}
	}
	synctest.Wait()
}

func (w *world) set(resource schema.GroupVersionResource, object *unstructured.Unstructured, value string, path ...string) {
	w.check(unstructured.SetNestedField(object.Object, value, path...))
	w.check(w.dynamic.Tracker().Update(resource, object, object.GetNamespace()))
}

func (w *world) list(resource schema.GroupVersionResource) []unstructured.Unstructured {
	kind := map[schema.GroupVersionResource]string{snapshotResource: "VolumeSnapshot", contentResource: "VolumeSnapshotContent"}[resource]
	list, err := w.dynamic.Tracker().List(resource, snapshotAPI.WithKind(kind), "")
	w.check(err)
	return list.(*unstructured.UnstructuredList).Items
}

// bind makes the claim NAMESPACE/data, and gives it the volume's one PersistentVolume.
func (w *world) bind(namespace, id string) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "data", UID: w.newUID(), CreationTimestamp: metav1.Now()}}
	claim.Spec.VolumeName = "pv"
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "d", VolumeHandle: id}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: namespace, Name: "data", UID: claim.UID}
	_ = w.api.Tracker().Delete(pvResource, "", "pv") // The first time there is none.
	w.check(errors.Join(w.api.Tracker().Add(claim), w.api.Tracker().Add(pv)))
	synctest.Wait()
}

func (w *world) claim() *corev1.PersistentVolumeClaim {
	object, err := w.api.Tracker().Get(claimResource, "a", "data")
	w.check(err)
	return object.(*corev1.PersistentVolumeClaim)
}

func (w *world) annotate(key, value string) {
	claim := w.claim()
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, key, value)
	w.check(w.api.Tracker().Update(claimResource, claim, "a"))
	synctest.Wait()
}

// wantShown compares NAMESPACE/ID of each content, all of which must be bound to a VolumeSnapshot.
func (w *world) wantShown(want ...string) {
	w.Helper()
	var got []string
	for _, content := range w.list(contentResource) {
		isBound := slices.ContainsFunc(w.list(snapshotResource), func(s unstructured.Unstructured) bool {
			return string(s.GetUID()) == text(&content, "spec", "volumeSnapshotRef", "uid")
		})
		if !isBound || text(&content, "spec", "deletionPolicy") != "Retain" {
			w.Errorf("a content is %v", content)
		}
		got = append(got, text(&content, "spec", "volumeSnapshotRef", "namespace")+"/"+text(&content, "spec", "source", "snapshotHandle"))
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		w.Fatalf("shown are %v, want %v", got, want)
	}
}

// wantEvents takes the events so far, and wants one for each text.
func (w *world) wantEvents(texts ...string) {
	w.Helper()
	var got []string
	for len(w.events.Events) > 0 {
		got = append(got, <-w.events.Events)
	}
	if !slices.EqualFunc(got, texts, strings.Contains) {
		w.Fatalf("the events are %q, want %q", got, texts)
	}
}

func (w *world) Volumes() []*adminpb.Volume { return w.now().volumes }
func (w *world) Answers(node string) bool   { return !slices.Contains(w.now().silent, node) }
func (w *world) AllAnswer() bool            { return len(w.now().silent) == 0 }

func (w *world) Volume(id string) *adminpb.Volume {
	for _, v := range w.Volumes() {
		if v.GetId() == id {
			return v
		}
	}
	return nil
}

func (w *world) Snapshots(id string) []*adminpb.Snapshot {
	// This lets the watches begin first. Unlike an API server, the fake does not replay a deletion since the list.
	time.Sleep(time.Millisecond)
	now := w.now()
	return slices.DeleteFunc(slices.Clone(now.snapshots), func(s *adminpb.Snapshot) bool {
		return s.GetVolumeId() != id || now.lagging && s.GetMaker() == "revert"
	})
}

func (w *world) Subscribe(notify func(string)) func() {
	w.locked(func() { w.subscriber = notify })
	return func() { w.locked(func() { w.subscriber = nil }) }
}

func (w *world) Refusals(_ context.Context, parameters map[string]string) ([]string, error) {
	if parameters["plugin"] == "quota" {
		return []string{"node n2: no quotas"}, nil
	}
	return nil, nil
}

func (w *world) Admin(string) adminpb.AdminClient { return admin{w: w} }

type admin struct {
	adminpb.AdminClient
	w *world
}

func (a admin) ListSnapshots(context.Context, *adminpb.ListRequest, ...grpc.CallOption) (*adminpb.ListSnapshotsResponse, error) {
	return &adminpb.ListSnapshotsResponse{Snapshots: slices.Clone(a.w.now().snapshots)}, a.w.call()
}

// Revert counts as two calls, since the operator may die before it or before its answer.
func (a admin) Revert(_ context.Context, req *adminpb.RevertRequest, _ ...grpc.CallOption) (*adminpb.RevertResponse, error) {
	w, resp := a.w, new(adminpb.RevertResponse)
	if err := w.call(); err != nil {
		return nil, err
	} else if err := w.now().refusal; err != nil {
		return nil, err
	}
	if req.GetDiscardCurrent() || req.GetVolumeId() != volumeID || req.GetSnapshotId() != "s1@n1" {
		w.Errorf("the request is %v", req)
	}
	w.locked(func() {
		w.reverts++
		resp.Replaced = &adminpb.Snapshot{Id: fmt.Sprintf("r%d@n1", w.reverts), VolumeId: volumeID, Maker: "revert"}
		w.snapshots = append(w.snapshots, resp.Replaced)
	})
	return resp, w.call()
}

func (a admin) ListBackups(context.Context, *adminpb.ListBackupsRequest, ...grpc.CallOption) (grpc.ServerStreamingClient[adminpb.VolumeBackup], error) {
	a.w.locked(func() { a.w.lists++ })
	return &backupStream{rest: a.w.now().backups, end: a.w.now().repository}, a.w.call()
}

type backupStream struct {
	grpc.ClientStream
	rest []*adminpb.VolumeBackup
	end  error
}

func (s *backupStream) Recv() (next *adminpb.VolumeBackup, _ error) {
	switch {
	case len(s.rest) > 0:
		next, s.rest = s.rest[0], s.rest[1:]
		return next, nil
	case s.end != nil:
		return nil, s.end
	}
	return nil, io.EOF
}
