package tenants

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A revert that is repeated after the workload has run again would undo new writes. So it has these steps:
//
//  1. An intent goes on the PersistentVolume, with the before-revert snapshots that exist.
//  2. The driver reverts, which adds one more. So whoever finds the intent can tell whether this step has happened.
//  3. The claim loses its request, and gets the intent's time. That tells a spent intent from a new request for the same snapshot.
//  4. The intent is removed.
const (
	revertTo         = prefix + "revert-to"
	revertedTo       = prefix + "reverted-to"
	revertedAt       = prefix + "reverted-at"
	intentAnnotation = prefix + "revert-intent"

	revertJob = "revert"
	// idlePoll is how often the caches are asked whether a claim has become idle.
	idlePoll = time.Second
	// revertPause is the time between two tries. It also lets a call whose answer was lost take its snapshot.
	revertPause = 30 * time.Second
)

type intent struct {
	Claim   types.UID `json:"claim"`
	Request string    `json:"request"`
	At      time.Time `json:"at"`
	Before  []string  `json:"before"`
	// Refused says that the driver has left the volume as it was. The intent then only times the next try.
	Refused bool `json:"refused,omitempty"`
}

func (i intent) stamp() string { return i.At.UTC().Format(time.RFC3339Nano) }

// refusal is why a request cannot be carried out as it stands.
type refusal string

func (r refusal) Error() string { return string(r) }

// revert carries out a claim's request, and tells the claim if that fails.
func (c *controller) revert(ctx context.Context, key string) (time.Duration, error) {
	claim, pv := c.cached(key)
	if claim == nil || claim.Annotations[revertTo] == "" {
		c.told.Delete(topic{key, revertJob})
		if pv == nil || pv.Annotations[intentAnnotation] == "" {
			return queue.Never, nil
		}
	}
	if pv == nil {
		// Another driver's claim gets no event. If this one is yet to be bound, its PersistentVolume brings it back here.
		return queue.Never, nil
	}
	if wait := c.whyWait(claim, pv); wait != "" && c.hasTold(claim, revertJob, wait) {
		return idlePoll, nil
	}
	// A stale cache could show a request that has been carried out.
	claim, err := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Get(ctx, claim.Name, metav1.GetOptions{})
	if err != nil {
		return 0, err
	}
	if pv, err = c.Client.CoreV1().PersistentVolumes().Get(ctx, pv.Name, metav1.GetOptions{}); err != nil || !c.isBound(claim, pv) {
		return revertPause, err
	}
	next, err := c.advance(ctx, claim, pv)
	if why, isRefusal := errors.AsType[refusal](err); isRefusal {
		c.tell(claim, revertJob, corev1.EventTypeWarning, "RevertRefused", fmt.Sprintf("The claim is not reverted to %.253q: %s", claim.Annotations[revertTo], why))
		return revertPause, nil
	}
	return next, err
}

// advance takes a revert through the steps that it can take now.
func (c *controller) advance(ctx context.Context, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) (time.Duration, error) {
	request, id := claim.Annotations[revertTo], c.handleOf(pv)
	if request == "" {
		return queue.Never, c.setIntent(ctx, pv, nil)
	}
	v := c.Drivers.Volume(id)
	if v == nil || !c.Drivers.Answers(homes.Primary(v)) {
		c.tell(claim, revertJob, corev1.EventTypeNormal, "RevertWaiting", c.whyWait(claim, pv))
		return idlePoll, nil
	}
	snapshots, err := c.currentSnapshots(ctx, v)
	if err != nil {
		return 0, err
	}
	var earlier intent
	_ = json.Unmarshal([]byte(pv.Annotations[intentAnnotation]), &earlier) // Without one, it matches no claim.
	if earlier.Claim == claim.UID && earlier.Request == request && earlier.stamp() != claim.Annotations[revertedAt] {
		if replaced := earlier.replaced(snapshots); replaced != nil && !earlier.Refused {
			return queue.Never, c.finish(ctx, claim, pv, earlier, replaced, " The driver's answer was lost, so check the data.")
		}
		if age := time.Since(earlier.At); age.Abs() < revertPause {
			return revertPause - age, nil
		}
	}
	handle, err := c.resolve(ctx, claim.Namespace, request, snapshots)
	if err != nil {
		return 0, err
	}
	if wait := c.whyWait(claim, pv); wait != "" {
		c.tell(claim, revertJob, corev1.EventTypeNormal, "RevertWaiting", wait)
		return idlePoll, nil
	}

	now := intent{Claim: claim.UID, Request: request, At: time.Now()}
	for _, s := range snapshots {
		if s.GetMaker() == string(state.Reversion) && !slices.Contains(now.Before, s.GetId()) {
			now.Before = append(now.Before, s.GetId())
		}
	}
	if err := c.setIntent(ctx, pv, &now); err != nil {
		return 0, err
	}
	resp, err := c.Drivers.Admin(homes.Primary(v)).Revert(ctx, &adminpb.RevertRequest{VolumeId: id, SnapshotId: handle})
	switch status.Code(err) {
	case codes.OK:
		return queue.Never, c.finish(ctx, claim, pv, now, resp.GetReplaced(), "")
	case codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.Aborted:
		return 0, err // It may have happened, which the next run finds out.
	}
	return c.fail(ctx, claim, pv, now, status.Convert(err).Message())
}

// replaced returns the snapshot that the intent's revert has taken, or nil.
func (i intent) replaced(snapshots []*adminpb.Snapshot) *adminpb.Snapshot {
	for _, s := range snapshots {
		if s.GetMaker() == string(state.Reversion) && !slices.Contains(i.Before, s.GetId()) {
			return s
		}
	}
	return nil
}

// whyWait says what keeps a claim from being reverted now, or nothing.
func (c *controller) whyWait(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) string {
	waits := fmt.Sprintf("The revert to %.253q waits ", claim.Annotations[revertTo])
	v := c.Drivers.Volume(c.handleOf(pv))
	if v == nil || !c.Drivers.Answers(homes.Primary(v)) {
		return waits + "for the volume's node, which does not answer"
	}
	users := c.podsOf(claim)
	if len(users) > 0 {
		return waits + "until no pod uses the claim, as " + slices.Min(users) + " does: stop the workload, or remove the annotation " + revertTo
	}
	if len(v.GetMounts()) > 0 {
		return waits + "until the volume is unmounted"
	}
	return ""
}

// currentSnapshots returns a volume's snapshots, some of them twice. It asks the primary, since the watch may lag.
func (c *controller) currentSnapshots(ctx context.Context, v *adminpb.Volume) ([]*adminpb.Snapshot, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	all := slices.Clone(c.Drivers.Snapshots(v.GetId()))
	for req := new(adminpb.ListRequest); ; {
		page, err := c.Drivers.Admin(homes.Primary(v)).ListSnapshots(ctx, req)
		if err != nil {
			return nil, err
		}
		all = append(all, slices.DeleteFunc(page.GetSnapshots(), func(s *adminpb.Snapshot) bool { return s.GetVolumeId() != v.GetId() })...)
		if req.After = page.GetNext(); req.After == "" {
			return all, nil
		}
	}
}

// resolve returns the ID of the snapshot that a VolumeSnapshot stands for, which must be one of the given ones.
func (c *controller) resolve(ctx context.Context, namespace, name string, snapshots []*adminpb.Snapshot) (string, error) {
	const fix = ": set the annotation " + revertTo + " to the name of one of the claim's VolumeSnapshots, or remove it"
	if validation.IsDNS1123Subdomain(name) != nil {
		return "", refusal("that is not a name" + fix)
	}
	snapshot, err := get(ctx, c.Dynamic.Resource(snapshotResource).Namespace(namespace), name)
	if err != nil {
		return "", err
	} else if snapshot == nil {
		return "", refusal("this namespace has no such VolumeSnapshot" + fix)
	}
	const unbound = refusal("that VolumeSnapshot is not ready: wait for it, or choose another")
	contentName := text(snapshot, "status", "boundVolumeSnapshotContentName")
	if contentName == "" {
		return "", unbound
	}
	content, err := get(ctx, c.Dynamic.Resource(contentResource), contentName)
	if err != nil {
		return "", err
	}
	ref := func(field string) string { return text(content, "spec", "volumeSnapshotRef", field) }
	switch handle := text(content, "status", "snapshotHandle"); {
	case ref("namespace") != namespace || ref("name") != name || ref("uid") != string(snapshot.GetUID()) || handle == "":
		return "", unbound
	case ident.IsBackupID(handle):
		return "", refusal("that is a backup: make a new claim with it as the dataSource, and remove the annotation " + revertTo)
	case text(content, "spec", "driver") != c.DriverName || !slices.ContainsFunc(snapshots, func(s *adminpb.Snapshot) bool { return s.GetId() == handle }):
		return "", refusal("this claim's volume has no such snapshot on the nodes that answer" + fix)
	default:
		return handle, nil
	}
}

// finish reports a revert that has happened, and ends the request.
func (c *controller) finish(ctx context.Context, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume, done intent, replaced *adminpb.Snapshot, remark string) error {
	c.Log.Info("reverted", "claim", claimOf(pv), "to", done.Request, "replaced", replaced.GetId())
	c.tell(claim, revertJob, corev1.EventTypeNormal, "Reverted", "The claim is reverted to "+done.Request+"."+whereIs(claimOf(pv), replaced)+remark)
	if err := c.endRequest(ctx, claim, map[string]string{revertedTo: done.Request, revertedAt: done.stamp()}); err != nil {
		return err
	}
	return c.setIntent(ctx, pv, nil)
}

// fail deals with an error that the driver has answered. If the volume is untouched, the revert is tried again later.
func (c *controller) fail(ctx context.Context, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume, failed intent, why string) (time.Duration, error) {
	why, _, _ = strings.Cut(why, "; or revert it with --discard-current") // A tenant cannot.
	v := c.Drivers.Volume(c.handleOf(pv))
	if v == nil {
		return 0, refusal(why)
	}
	snapshots, err := c.currentSnapshots(ctx, v)
	if err != nil {
		return 0, err
	}
	// The watch may still show a snapshot that the driver took and has removed again. That only ends the request early.
	replaced := failed.replaced(snapshots)
	if replaced == nil {
		failed.Refused = true
		if err := c.setIntent(ctx, pv, &failed); err != nil {
			return 0, err
		}
		return 0, refusal(why)
	}
	c.tell(claim, revertJob, corev1.EventTypeWarning, "RevertFailed",
		"The revert to "+failed.Request+" has failed after it began: "+why+"."+whereIs(claimOf(pv), replaced)+" Set the annotation "+revertTo+" again to retry.")
	// In this order, an interruption leads to another try, and not to a report of success.
	if err := c.setIntent(ctx, pv, nil); err != nil {
		return 0, err
	}
	return queue.Never, c.endRequest(ctx, claim, nil)
}

func whereIs(claim string, replaced *adminpb.Snapshot) string {
	if replaced == nil {
		return ""
	}
	shown := item{claim: claim, kind: kinds[state.Reversion], handle: replaced.GetId(), created: replaced.GetCreated()}
	return " What it held before is in the VolumeSnapshot " + shown.snapshotName() + "."
}

// endRequest removes a claim's request and adds annotations, unless the tenant has asked for something else meanwhile.
func (c *controller) endRequest(ctx context.Context, claim *corev1.PersistentVolumeClaim, add map[string]string) error {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value string `json:"value,omitempty"`
	}
	path := func(key string) string { return "/metadata/annotations/" + strings.ReplaceAll(key, "/", "~1") }
	operations := []operation{{"test", "/metadata/uid", string(claim.UID)}, {"test", path(revertTo), claim.Annotations[revertTo]}, {"remove", path(revertTo), ""}}
	for key, value := range add {
		operations = append(operations, operation{"add", path(key), value})
	}
	patch, _ := json.Marshal(operations) // Strings always encode.
	_, err := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Patch(ctx, claim.Name, types.JSONPatchType, patch, metav1.PatchOptions{})
	return err
}

// setIntent writes an intent, or removes it if that is nil, and updates pv. It fails if pv has changed since it was
// read, so of two operators only one goes on.
func (c *controller) setIntent(ctx context.Context, pv *corev1.PersistentVolume, i *intent) error {
	value := []byte("null")
	if i != nil {
		encoded, _ := json.Marshal(i) // Its fields always encode.
		value, _ = json.Marshal(string(encoded))
	} else if pv.Annotations[intentAnnotation] == "" {
		return nil
	}
	patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q, "annotations": {%q: %s}}}`, pv.ResourceVersion, intentAnnotation, value)
	patched, err := c.Client.CoreV1().PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if err == nil {
		*pv = *patched
	}
	return err
}
