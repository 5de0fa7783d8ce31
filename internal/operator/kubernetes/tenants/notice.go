package tenants

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/restorable"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
)

const (
	// newFor is how long a claim counts as new.
	newFor = time.Hour
	// repeatAfter is when an event that still holds is sent again. Kubernetes drops events after an hour.
	repeatAfter = 30 * time.Minute
)

// topic is the key in controller.told.
type topic struct{ claim, job string }

type telling struct {
	uid     types.UID
	message string
	at      time.Time
}

// hasTold reports whether a message is the last that a job has sent to a claim, and is recent.
func (c *controller) hasTold(claim *corev1.PersistentVolumeClaim, job, message string) bool {
	value, _ := c.told.Load(topic{claim.Namespace + "/" + claim.Name, job})
	last, _ := value.(telling)
	return last.uid == claim.UID && last.message == message && time.Since(last.at) < repeatAfter
}

// tell puts an event on a claim, unless it has just had the same one.
func (c *controller) tell(claim *corev1.PersistentVolumeClaim, job, eventType, reason, message string) {
	if !c.hasTold(claim, job, message) {
		c.told.Store(topic{claim.Namespace + "/" + claim.Name, job}, telling{claim.UID, message, time.Now()})
		c.Events.Event(claim, eventType, reason, message)
	}
}

// notice tells a new claim that starts empty of the data that an earlier claim of its name has left.
func (c *controller) notice(ctx context.Context, key string) (time.Duration, error) {
	const job = "notice"
	claim, pv := c.cached(key)
	if claim == nil || claim.DeletionTimestamp != nil || time.Since(claim.CreationTimestamp.Time) > newFor {
		c.told.Delete(topic{key, job})
		return queue.Never, nil
	}
	if claim.Annotations[restorable.Annotation] != "" || claim.Spec.DataSource != nil || claim.Spec.DataSourceRef != nil {
		return queue.Never, nil
	}
	// Until a claim is bound, its volume has no backup. One that it names may have, and is not earlier data.
	if pv == nil && claim.Spec.VolumeName != "" {
		return queue.Never, nil
	}
	sources := slices.DeleteFunc(append(restorable.Kept(c.Drivers.Volumes()), c.backups.ofClaim(key)...), func(s restorable.Source) bool {
		return s.Claim != key || s.VolumeID == c.handleOf(pv) ||
			slices.ContainsFunc(c.persistentVolumes(s.VolumeID), func(other *corev1.PersistentVolume) bool { return claimOf(other) != key })
	})
	if len(sources) == 0 {
		return queue.Never, nil
	}
	message := "This claim starts empty, but an earlier claim of its name has left data. " + restorable.Advice(restorable.Choose(sources, key))
	if pv == nil && !c.hasTold(claim, job, message) {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		if class, err := c.ownClass(ctx, claim); class == nil {
			return queue.Never, err
		}
	}
	c.tell(claim, job, corev1.EventTypeWarning, "EarlierDataFound", message)
	return queue.Never, nil
}
