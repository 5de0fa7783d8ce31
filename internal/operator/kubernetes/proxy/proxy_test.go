package proxy

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/hashicorp/go-hclog"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/names"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const backupID = "backup-0123456789abcdef"

func TestErrorsPassWithTheirDetails(t *testing.T) {
	w := newWorld(t)
	want, err := status.New(codes.ResourceExhausted, "no room").WithDetails(&errdetails.ErrorInfo{Reason: "WHY"})
	w.check(err)
	w.after = func(string) error { return want.Err() }

	w.stop()
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	p := &proxy{client: w.api, log: hclog.NewNullLogger()}
	go func() { ended <- p.serve(ctx, filepath.Join(w.dir, "served"), filepath.Join(w.dir, "gateway")) }()
	w.conn = w.dial("served")
	client := csi.NewControllerClient(w.conn)
	_, deleteErr := client.DeleteVolume(ctx, &csi.DeleteVolumeRequest{}, grpc.WaitForReady(true))
	_, createErr := w.create(w.claim(""))
	for _, err := range []error{deleteErr, createErr} {
		if !proto.Equal(status.Convert(err).Proto(), want.Proto()) {
			t.Errorf("got %v", status.Convert(err).Proto())
		}
	}
	if _, err := adminpb.NewAdminClient(w.conn).ListNodes(ctx, &adminpb.ListNodesRequest{}); status.Code(err) != codes.Unimplemented {
		t.Errorf("the Admin service answers: %v", err)
	}
	cancel()
	w.check(<-ended)
}

func TestAClassStatesAllParameters(t *testing.T) {
	w := newWorld(t)
	class := map[string]string{"standbys": "2", "hostpath.csi.local/failover": "auto"}
	_, err := csi.NewControllerClient(w.conn).ControllerModifyVolume(t.Context(), &csi.ControllerModifyVolumeRequest{MutableParameters: class})
	w.check(err)
	if got := w.modified; len(got) != len(volume.MutableKeys()) || got["standbys"] != "2" || got["hostpath.csi.local/failover"] != "auto" || got["hostpath.csi.local/backup-schedule"] != volume.Initial {
		t.Errorf("the driver got %v", got)
	}
}

func TestAClassIsNotAppliedAgainToAClaimThatWasLost(t *testing.T) {
	for name, c := range map[string]struct {
		applied, current string
		want             bool
	}{
		"its first class":               {"", "", true},
		"another class":                 {"daily", "daily", true},
		"back after a failed change":    {"hourly", "hourly", true},
		"it was lost":                   {"hourly", "", false},
		"it was lost, and then changed": {"daily", "", true},
	} {
		w := newWorld(t)
		claim, pv := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: "data"}}, &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
		claim.Spec.VolumeAttributesClassName, claim.Status.CurrentVolumeAttributesClassName, pv.Spec.VolumeAttributesClassName = new("hourly"), &c.current, &c.applied
		w.check(errors.Join(w.api.Tracker().Add(claim), w.api.Tracker().Add(pv)))
		_, err := csi.NewControllerClient(w.conn).ControllerModifyVolume(t.Context(), &csi.ControllerModifyVolumeRequest{
			MutableParameters: map[string]string{claimNamespaceKey: "a", claimNameKey: "data", volumeNameKey: "pv"},
		})
		w.check(err)
		if c.want && len(w.modified) != len(volume.MutableKeys()) || !c.want && w.modified != nil {
			t.Errorf("%s: the driver got %v", name, w.modified)
		}
	}
}

func TestTheLabelIsUsedOnlyWhileTheOperatorRuns(t *testing.T) {
	for _, c := range []struct {
		holder, standbys string
		age              time.Duration
		want             bool
	}{{"o", "1", 0, true}, {"o", "", 0, false}, {"", "1", 0, false}, {"o", "1", time.Minute, false}} {
		w := newWorld(t)
		w.check(w.api.Tracker().Add(&coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Namespace: "system", Name: names.Lease("r")},
			Spec:       coordinationv1.LeaseSpec{HolderIdentity: &c.holder, RenewTime: &metav1.MicroTime{Time: time.Now().Add(-c.age)}},
		}))
		req := w.claim("")
		req.Parameters["standbys"] = c.standbys
		v, err := w.create(req)
		w.check(err)
		if got := v.GetAccessibleTopology(); (len(got) == 1 && got[0].GetSegments()[names.HomeLabel(v.GetVolumeId())] == names.HomeValue) != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

// TestARestoreSurvivesAKillAtEveryStep loses each of the gateway's answers in turn. The scheduler then chooses another node.
func TestARestoreSurvivesAKillAtEveryStep(t *testing.T) {
	for _, isKept := range []bool{true, false} {
		for step, isHit := 1, true; isHit; step++ {
			w := newWorld(t)
			w.backUp(backupID, "a/data")
			w.keep("others@n2", "b/data")
			if isKept {
				w.keep("old@n2", "a/data")
			}
			req := w.claim("latest")
			req.MutableParameters = map[string]string{"failover": "auto"}
			w.after = func(string) error {
				if w.calls == step {
					return status.Error(codes.Unavailable, "lost")
				}
				return nil
			}
			_, err := w.create(req)
			if isHit = err != nil; isHit && !isUnfinished(err) {
				t.Errorf("step %d: the provisioner would give up after %v", step, err)
			}
			w.after = nil
			w.restart()
			req.AccessibilityRequirements = on("n2")
			got, err := w.create(req)
			w.check(err)
			live := w.live()
			if len(live) != 1 || !proto.Equal(got, describe(live[0])) || got.GetCapacityBytes() != 2*gib {
				t.Fatalf("step %d: the answer is %v, and the volumes are %v", step, got, live)
			}
			if isKept && (got.GetVolumeId() != "old@n2" || w.modified["failover"] != "auto") || !isKept && live[0].GetSource() != backupID {
				t.Errorf("step %d: got %v with %v", step, live[0], w.modified)
			}
		}
	}
}

func TestAConvertedVolumeIsRestoredUnderItsFirstClass(t *testing.T) {
	w := newWorld(t)
	w.keep("old@n2", "a/data").ConvertedFrom = "mkdir"
	req := w.claim("latest")
	req.Parameters["plugin"] = "mkdir"
	if got, err := w.create(req); err != nil || got.GetVolumeId() != "old@n2" {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestWhatARestoreStartsFrom(t *testing.T) {
	for name, c := range map[string]struct {
		restore string
		prepare func(*world)
		want    string // the volume's ID and its source
	}{
		"no annotation":  {"", func(w *world) { w.keep("old@n2", "a/data"); w.silent = "down" }, "new1@n1"},
		"only another's": {"latest", func(w *world) { w.keep("old@n2", "b/data"); w.backUp(backupID, "aa/data") }, "new1@n1"},
		"no repository":  {"latest", func(w *world) { w.repository = volume.About("node", "n1", volume.ErrNoRepository) }, "new0@n1"},
		"a sibling's ID": {"old@n2", func(w *world) { w.keep("old@n2", "a/other"); w.repository = errors.New("down") }, "old@n2"},
		"a backup's ID":  {backupID, func(w *world) { w.keep("old@n2", "a/data"); w.backUp(backupID, "a/data") }, "new1@n1" + backupID},
		"not a move's old copy": {"latest", func(w *world) {
			w.keep("old@n2", "a/data").Role = "former"
			w.backUp(backupID, "a/data")
		}, "new1@n1" + backupID},
		"not a volume without data": {"latest", func(w *world) {
			w.keep("old@n2", "a/data").Problems = []*wire.Problem{{Reason: string(volume.DataGone), Unusable: true}}
			w.backUp(backupID, "a/data")
		}, "new1@n1" + backupID},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			c.prepare(w)
			v, err := w.create(w.claim(c.restore))
			w.check(err)
			if got := v.GetVolumeId() + w.find(v.GetVolumeId()).GetSource(); got != c.want {
				t.Errorf("got %s, want %s", got, c.want)
			}
			if told := len(w.events.Events); (told == 1) != (c.restore != "") {
				t.Errorf("there are %d events", told)
			}
		})
	}
}

func TestARestoreThatIsRefusedChangesNothing(t *testing.T) {
	type request = *csi.CreateVolumeRequest
	for name, c := range map[string]struct {
		restore string
		prepare func(*world, request)
		code    codes.Code
		says    string
	}{
		"a silent node":     {"latest", func(w *world, _ request) { w.silent = "secret" }, codes.Unavailable, "node n2"},
		"a repository down": {"latest", func(w *world, _ request) { w.repository = status.Error(codes.FailedPrecondition, "secret") }, codes.Unavailable, "repository"},
		"an API server down": {"latest", func(w *world, _ request) {
			w.api.PrependReactor("get", "*", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, errors.New("down") })
		}, codes.Unavailable, "cannot read the claim"},
		"a damaged repository": {"latest", func(w *world, _ request) { w.isDamaged = true }, codes.Unavailable, "cannot be read"},
		"a volume that lives":  {"latest", func(w *world, _ request) { w.find("old@n2").Deleted = 0 }, codes.Unavailable, "still exists"},
		"an old PersistentVolume": {"latest", func(w *world, _ request) {
			pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
			pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "d", VolumeHandle: "old@n2"}
			w.check(w.api.Tracker().Add(pv))
		}, codes.Unavailable, "PersistentVolume pv"},
		"an accident":       {"latest", func(w *world, _ request) { w.keep("empty@n1", "a/data").Deleted = 3000 }, codes.FailedPrecondition, "old@n2"},
		"another's volume":  {"x@n1", func(w *world, _ request) { w.keep("x@n1", "aa/secret") }, codes.NotFound, "this namespace has no"},
		"another's backup":  {backupID, func(w *world, _ request) { w.backUp(backupID, "b/secret") }, codes.NotFound, "this namespace has no"},
		"nobody's volume":   {"x@n1", func(w *world, _ request) { w.keep("x@n1", "") }, codes.NotFound, "this namespace has no"},
		"a misspelt value":  {"Latest", func(*world, request) {}, codes.NotFound, "this namespace has no"},
		"a larger volume":   {"latest", func(w *world, _ request) { w.find("old@n2").Bytes = 3 * gib }, codes.OutOfRange, "request of 3Gi"},
		"raw block":         {"latest", func(w *world, _ request) { w.find("old@n2").Block = true }, codes.InvalidArgument, "volumeMode: Block"},
		"another class":     {"latest", func(_ *world, r request) { r.Parameters["plugin"] = "mkdir" }, codes.InvalidArgument, "earlier StorageClass"},
		"a dataSource too":  {"latest", func(_ *world, r request) { r.VolumeContentSource = &csi.VolumeContentSource{} }, codes.InvalidArgument, "dataSource"},
		"a claim that went": {"latest", func(_ *world, r request) { r.Name = "pvc-before" }, codes.NotFound, "has been deleted"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.keep("old@n2", "a/data")
			req := w.claim(c.restore)
			c.prepare(w, req)
			before := len(w.live())
			_, err := w.create(req)
			if status.Code(err) != c.code || !strings.Contains(err.Error(), c.says) || strings.Contains(err.Error(), "secret") || len(w.live()) != before {
				t.Errorf("got %v, and the volumes %v", err, w.live())
			}
		})
	}
}

func TestAnUnfinishedCreateIsAnsweredAfterItsClaimHasGone(t *testing.T) {
	w := newWorld(t)
	req := w.claim("")
	first, err := w.create(req)
	w.check(err)
	w.check(w.api.CoreV1().PersistentVolumeClaims("a").Delete(t.Context(), "data", metav1.DeleteOptions{}))
	if again, err := w.create(req); err != nil || !proto.Equal(first, again) {
		t.Errorf("got %v, %v", again, err)
	}
}
