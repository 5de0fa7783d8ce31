package tenants

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	clienttesting "k8s.io/client-go/testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/restorable"
)

var scheduled = item{claim: "a/data", kind: "scheduled", handle: "s1@n1"}

func (w *world) backUp(of, claim string) {
	w.backups = append(w.backups, &adminpb.VolumeBackup{Id: backupID, VolumeId: of, VolumeClaim: claim})
}

func TestNamesAreValid(t *testing.T) {
	long := strings.Repeat("a.", 126) + "a"
	name := item{claim: "a/" + long, kind: "before-revert"}.snapshotName()
	if errs := append(validation.IsDNS1123Subdomain(name), validation.IsValidLabelValue(shorten("b"+long, 63))...); errs != nil {
		t.Error(errs)
	}
}

func TestSnapshotsGoOnlyOnEvidence(t *testing.T) {
	inWorld(t, func(w *world) {
		w.backUp(volumeID, "stale/name")
		w.snapshots = append(w.snapshots, &adminpb.Snapshot{Id: "user@n1", VolumeId: volumeID}, &adminpb.Snapshot{Id: "brief@n1", VolumeId: volumeID, Maker: "driver"})
		w.start(0)
		w.wantShown("a/"+backupID, "a/s1@n1")

		volumes := w.volumes
		w.change(func() { w.snapshots, w.backups, w.silent, w.repository = nil, nil, []string{"n2"}, errors.New("down") })
		time.Sleep(time.Hour)
		w.change(func() { w.volumes, w.silent = nil, []string{"n1", "n2"} })
		w.start(0)
		w.wantShown("a/"+backupID, "a/s1@n1")

		w.change(func() { w.volumes, w.silent = volumes, []string{"n3"} })
		w.wantShown("a/" + backupID)
		w.change(func() { w.repository = nil })
		time.Sleep(listInterval)
		w.wantShown()
		if left := w.list(snapshotResource); len(left) > 0 {
			w.Errorf("left are %v", left)
		}
	})
}

func TestAnIdleOperatorIsQuiet(t *testing.T) {
	inWorld(t, func(w *world) {
		w.start(0)
		calls, lists := len(w.dynamic.Actions())+len(w.api.Actions()), w.now().lists
		w.change(func() {})
		if now := len(w.dynamic.Actions()) + len(w.api.Actions()); now != calls || w.now().lists != lists {
			w.Errorf("it made %d calls and %d lists", now-calls, w.now().lists-lists)
		}
		for last := range int64(20) {
			w.locked(func() { w.volumes[0].Protection = &adminpb.Protection{LastBackup: last + 1} })
			w.subscriber(volumeID)
		}
		w.change(func() { w.backUp(volumeID, "") })
		w.wantShown("a/"+backupID, "a/s1@n1")
		if got := w.now().lists - lists; got != 1 {
			w.Errorf("it listed the backups %d times", got)
		}
	})
}

func TestSnapshotsComeBackAfterAKillAtEveryStep(t *testing.T) {
	for step, died := 1, true; died; step++ {
		inWorld(t, func(w *world) {
			w.start(0)
			w.stop()
			w.check(w.dynamic.Tracker().Delete(snapshotResource, "a", scheduled.snapshotName()))
			w.start(step)
			died = w.now().dead
			w.start(0)
			w.wantShown("a/s1@n1")
		})
	}
}

func TestSnapshotsFollowTheClaim(t *testing.T) {
	inWorld(t, func(w *world) {
		w.backUp("earlier@n1", "a/data")
		w.start(0)
		w.wantShown("a/"+backupID, "a/s1@n1")

		w.check(w.api.Tracker().Delete(claimResource, "a", "data"))
		w.settle()
		w.wantShown("a/"+backupID, "a/s1@n1")
		for _, s := range w.list(snapshotResource) {
			w.check(w.dynamic.Tracker().Delete(snapshotResource, "a", s.GetName()))
		}
		w.settle()
		w.wantShown()
		w.bind("a", volumeID)
		w.settle()
		w.wantShown("a/"+backupID, "a/s1@n1")

		// The claim in a still names the PersistentVolume, as any tenant's can.
		w.bind("b", volumeID)
		w.settle()
		w.wantShown("a/"+backupID, "b/s1@n1")
	})
}

func TestATenantsObjectsAreLeftAlone(t *testing.T) {
	inWorld(t, func(w *world) {
		c := &controller{}
		own := c.object(scheduled, "VolumeSnapshot", scheduled.snapshotName(), map[string]any{"source": map[string]any{"persistentVolumeClaimName": "data"}})
		other := c.object(scheduled, "VolumeSnapshot", scheduled.snapshotName(), map[string]any{"source": map[string]any{"volumeSnapshotContentName": scheduled.contentName()}})
		own.SetNamespace("a")
		other.SetNamespace("b")
		w.start(0)
		w.stop()
		w.check(w.dynamic.Tracker().Delete(snapshotResource, "a", own.GetName()))
		w.check(errors.Join(w.dynamic.Tracker().Add(own), w.dynamic.Tracker().Add(other)))
		w.start(0)
		w.change(func() { w.snapshots = nil })
		time.Sleep(10 * time.Minute)
		w.wantShown()
		if left := w.list(snapshotResource); len(left) != 2 {
			w.Errorf("left are %v", left)
		}
	})
}

func TestAContentThatCouldDeleteDataIsLeftAlone(t *testing.T) {
	inWorld(t, func(w *world) {
		w.start(0)
		w.set(contentResource, &w.list(contentResource)[0], "Delete", "spec", "deletionPolicy")
		w.bind("b", volumeID)
		w.settle()
		if _, err := w.dynamic.Tracker().Get(snapshotResource, "a", scheduled.snapshotName()); err != nil {
			w.Error(err)
		}
	})
}

func TestTheSnapshotCRDsMayComeLater(t *testing.T) {
	inWorld(t, func(w *world) {
		var installed atomic.Bool
		w.dynamic.PrependReactor("*", "*", func(a clienttesting.Action) (bool, runtime.Object, error) {
			return !installed.Load(), nil, apierrors.NewNotFound(a.GetResource().GroupResource(), "")
		})
		w.start(0)
		w.wantShown()
		installed.Store(true)
		w.settle()
		w.wantShown("a/s1@n1")
	})
}

func (w *world) wantReverted(times int) {
	w.Helper()
	pv, err := w.api.Tracker().Get(pvResource, "", "pv")
	w.check(err)
	notes, left := w.claim().Annotations, pv.(*corev1.PersistentVolume).Annotations
	if got := w.now().reverts; got != times || notes[revertTo] != "" || notes[revertedTo] != scheduled.snapshotName() || len(left) > 0 {
		w.Fatalf("after %d reverts, want %d, the claim has %v and the PersistentVolume %v", got, times, notes, left)
	}
}

func TestARevertWaitsUntilTheClaimIsIdle(t *testing.T) {
	inWorld(t, func(w *world) {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: "db"}}
		w.check(w.api.Tracker().Add(pod))
		w.start(0)
		w.annotate(revertTo, scheduled.snapshotName())
		w.change(func() { w.volumes = []*adminpb.Volume{{Id: volumeID, Mounts: []string{"/mnt"}}} })
		pod.Status.Phase = corev1.PodSucceeded
		w.check(w.api.Tracker().Update(podResource, pod, "a"))
		w.settle()
		w.change(func() { w.volumes, w.silent = []*adminpb.Volume{{Id: volumeID}}, []string{"n1"} })
		w.change(func() { w.silent, w.refusal = nil, status.Error(codes.ResourceExhausted, "no room") })
		w.change(func() { w.refusal = nil })
		w.wantEvents("as db does", "unmounted", "does not answer", "no room", item{claim: "a/data", kind: "before-revert", handle: "r1@n1"}.snapshotName())
		w.wantReverted(1)
		w.change(func() {})
		w.wantShown("a/r1@n1", "a/s1@n1")
	})
}

func TestARevertHappensOnceAfterAKillAtEveryStep(t *testing.T) {
	for step, died := 1, true; died; step++ {
		inWorld(t, func(w *world) {
			w.lagging = true
			w.start(0)
			w.stop()
			w.annotate(revertTo, scheduled.snapshotName())
			w.start(step)
			died = w.now().dead
			// If the tenant has seen it end, they ask for the same again, and that is a new request.
			want := 1
			if w.claim().Annotations[revertTo] == "" {
				want++
				w.annotate(revertTo, scheduled.snapshotName())
			}
			w.start(0)
			w.wantReverted(want)
		})
	}
}

func TestAStaleCacheRepeatsNoRevert(t *testing.T) {
	inWorld(t, func(w *world) {
		w.start(0)
		w.stop()
		w.annotate(revertTo, scheduled.snapshotName())
		w.locked(func() { w.stale = true })
		w.start(0)
		w.start(0)
		w.wantReverted(1)
	})
}

func TestARevertIsRefused(t *testing.T) {
	inWorld(t, func(w *world) {
		w.backUp(volumeID, "")
		w.start(0)
		// These are a snapshot of another volume, and a copy of a VolumeSnapshot that its content does not name.
		foreign := item{claim: "a/other", kind: "scheduled", handle: "s2@n1", volumeID: "other@n1"}
		w.locked(func() { w.snapshots = append(w.snapshots, &adminpb.Snapshot{Id: "s2@n1", VolumeId: "other@n1"}) })
		c := &controller{Config: w.cfg}
		w.check(c.show(w.Context(), foreign))
		forged := c.object(scheduled, "VolumeSnapshot", "forged", map[string]any{})
		forged.SetNamespace("a")
		forged.Object["status"] = map[string]any{"boundVolumeSnapshotContentName": scheduled.contentName()}
		w.check(w.dynamic.Tracker().Add(forged))
		w.settle()
		for request, says := range map[string]string{
			"../b/x": "not a name", "s1@n1": "not a name", "absent": "no such VolumeSnapshot", "forged": "not ready", foreign.snapshotName(): "no such snapshot",
			item{claim: "a/data", kind: "backup", handle: backupID}.snapshotName(): "is a backup",
		} {
			w.annotate(revertTo, request)
			w.settle()
			w.wantEvents(says)
		}
		if w.now().reverts > 0 {
			w.Error("it was reverted")
		}
	})
}

func TestANewClaimIsToldOfEarlierData(t *testing.T) {
	inWorld(t, func(w *world) {
		w.backUp("others@n1", "b/data")
		w.backUp(volumeID, "a/data")
		w.start(0)
		w.wantEvents()

		w.change(func() { w.volumes = []*adminpb.Volume{{Id: volumeID, Claim: "a/data", Deleted: 1}} })
		w.check(w.api.Tracker().Delete(pvResource, "", "pv"))
		for _, c := range []struct {
			provisioner, restore string
			want                 []string
		}{{"d", "", []string{restorable.Annotation + ": " + volumeID}}, {"d", "latest", nil}, {"another", "", nil}} {
			class := string(w.newUID())
			w.check(w.api.Tracker().Add(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: class}, Provisioner: c.provisioner}))
			claim := w.claim()
			claim.UID, claim.Annotations = w.newUID(), map[string]string{restorable.Annotation: c.restore}
			claim.Spec = corev1.PersistentVolumeClaimSpec{StorageClassName: &class}
			w.check(w.api.Tracker().Update(claimResource, claim, "a"))
			w.change(func() {})
			w.wantEvents(c.want...)
		}
	})
}

func TestAWaitingClaimIsToldWhichNodesCannotServeItsClass(t *testing.T) {
	for name, c := range map[string]struct {
		provisioner, plugin, selected string
		want                          []string
	}{
		"a node lacks the plugin": {"d", "quota", "", []string{"node n2: no quotas"}},
		"all nodes have it":       {"d", "image", "", nil},
		"a node has been found":   {"d", "quota", "n1", nil},
		"another driver's class":  {"another", "quota", "", nil},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "class"}, Provisioner: c.provisioner, Parameters: map[string]string{"plugin": c.plugin}}
				claim := w.claim()
				claim.Spec, claim.Annotations = corev1.PersistentVolumeClaimSpec{StorageClassName: &class.Name}, map[string]string{"volume.kubernetes.io/selected-node": c.selected}
				w.check(errors.Join(w.api.Tracker().Add(class), w.api.Tracker().Delete(pvResource, "", "pv"), w.api.Tracker().Update(claimResource, claim, "a")))
				w.start(0)
				w.wantEvents()

				w.check(w.api.Tracker().Add(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: "pinned"}}))
				w.settle()
				w.wantEvents(c.want...)
			})
		})
	}
}
