package tenants

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
)

const (
	// A claim is explained once it has waited for pendingPatience. Its pods are looked for again every pendingPoll.
	pendingPatience, pendingPoll = 10 * time.Second, 30 * time.Second
	// mostRefusals keeps an event short.
	mostRefusals = 3
)

// explainPending tells a claim whose pod finds no node which nodes cannot serve its class. Such a node reports no room,
// so all that the scheduler says is that it lacks free storage.
func (c *controller) explainPending(ctx context.Context, key string) (time.Duration, error) {
	const job = "pending"
	claim, _ := c.cached(key)
	if claim == nil || claim.Spec.VolumeName != "" {
		c.told.Delete(topic{key, job})
		return queue.Never, nil
	}
	if waited := time.Since(claim.CreationTimestamp.Time); waited < pendingPatience {
		return pendingPatience - waited, nil
	}
	// The scheduler sets this annotation once it has found a node.
	if len(c.podsOf(claim)) == 0 || claim.Annotations["volume.kubernetes.io/selected-node"] != "" {
		return pendingPoll, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	class, err := c.ownClass(ctx, claim)
	if class == nil {
		return repeatAfter, err
	}
	refusals, err := c.Drivers.Refusals(ctx, class.Parameters)
	if len(refusals) > mostRefusals {
		refusals = append(refusals[:mostRefusals], fmt.Sprintf("and %d more", len(refusals)-mostRefusals))
	}
	if err == nil && len(refusals) > 0 {
		c.tell(claim, job, corev1.EventTypeWarning, "ClassUnusable", fmt.Sprintf(
			"Some nodes cannot serve the class %s, which the scheduler shows as a lack of free storage. Let the pod run on another node, or choose another class. The cause is on %s",
			class.Name, strings.Join(refusals, "; ")))
	}
	return 10 * pendingPoll, err
}

// ownClass returns a claim's StorageClass, or nil unless that is one of this driver's.
func (c *controller) ownClass(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*storagev1.StorageClass, error) {
	name := claim.Spec.StorageClassName
	if name == nil || *name == "" {
		return nil, nil
	}
	class, err := c.Client.StorageV1().StorageClasses().Get(ctx, *name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err), err == nil && class.Provisioner != c.DriverName:
		return nil, nil
	case err != nil:
		return nil, err
	}
	return class, nil
}
