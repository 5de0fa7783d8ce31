package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/hostpath-csi/hostpath-csi/internal/operator"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/names"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/replace"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
)

// Offer labels the nodes that could mount a volume with standbys, and has its PersistentVolume follow that label. One
// with a single home goes on naming its node, and so needs no operator.
func (a *Adapter) Offer(ctx context.Context, volumeID string, homes operator.Homes) error {
	volumes := indexed[corev1.PersistentVolume](a.volumes, byHandle, volumeID)
	wanted := names.NodeAffinity(homes.All)
	if len(homes.All) > 1 || slices.ContainsFunc(volumes, names.FollowsLabel) {
		wanted = names.LabelAffinity(volumeID)
		if err := a.label(ctx, volumeID, homes.Usable); err != nil {
			return err
		}
	}
	for _, pv := range volumes {
		isRight := names.FollowsLabel(pv) || len(homes.All) == 1 && slices.Equal(names.NodesNamedBy(pv), homes.All)
		isRetired := pv.DeletionTimestamp != nil || pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed
		if isRight || isRetired {
			continue
		}
		if err := a.replacements.ask(pv.Name, replacement{volumeID: volumeID, affinity: wanted}); err != nil {
			return operator.Finding{Reason: operator.RecordDisagrees, Message: fmt.Sprintf("its homes are %s, and its PersistentVolume cannot follow them: %v", strings.Join(homes.All, ", "), err)}
		}
	}
	return nil
}

// label gives a volume's label to just some nodes.
func (a *Adapter) label(ctx context.Context, volumeID string, keys []string) (err error) {
	label := names.HomeLabel(volumeID)
	a.labelled.Store(label, volumeID)
	for key, n := range a.nodes.Load().objects {
		value, has := n.Labels[label]
		if isWanted := slices.Contains(keys, key); isWanted && value != names.HomeValue {
			err = errors.Join(err, a.setLabel(ctx, n.Name, label, new(names.HomeValue)))
		} else if !isWanted && has {
			err = errors.Join(err, a.setLabel(ctx, n.Name, label, nil))
		}
	}
	return err
}

// metadataPatch is a JSON merge patch, in which nil removes a member.
type metadataPatch struct {
	Labels      map[string]*string `json:"labels,omitempty"`
	Annotations map[string]*string `json:"annotations,omitempty"`
}

func (p metadataPatch) encode() []byte {
	text, _ := json.Marshal(map[string]metadataPatch{"metadata": p}) // It always encodes.
	return text
}

func (a *Adapter) setLabel(ctx context.Context, node, label string, value *string) error {
	_, err := a.Client.CoreV1().Nodes().Patch(ctx, node, types.MergePatchType, metadataPatch{Labels: map[string]*string{label: value}}.encode(), metav1.PatchOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("label node %s: %w", node, err)
	}
	return nil
}

// dropLabels takes from each node that answers the labels of volumes that neither Kubernetes nor a driver has any more.
func (a *Adapter) dropLabels(ctx context.Context) (err error) {
	isKept := map[string]bool{}
	for _, id := range a.Volumes() {
		isKept[names.HomeLabel(id)] = true
	}
	for _, v := range a.Drivers.Volumes() {
		isKept[names.HomeLabel(v.GetId())] = isKept[names.HomeLabel(v.GetId())] || v.GetDeleted() == 0
	}
	for key, n := range a.nodes.Load().objects {
		for label := range n.Labels {
			if strings.HasPrefix(label, names.HomePrefix) && !isKept[label] && a.Drivers.Answers(key) {
				err = errors.Join(err, a.setLabel(ctx, n.Name, label, nil))
			}
		}
	}
	return err
}

// replacements replaces one PersistentVolume at a time, so that each is gone for as short a time as can be.
type replacements struct {
	queue *queue.Queue[string] // by name, and with none to tidy up

	mu     sync.Mutex
	wanted map[string]replacement
}

type replacement struct {
	volumeID string
	affinity *corev1.VolumeNodeAffinity
	failure  error
}

func (r *replacements) start(ctx context.Context, a *Adapter, changed func(string)) {
	replacer := replace.Replacer{Client: a.Client, Namespace: a.Namespace}
	r.wanted = map[string]replacement{}
	r.queue = queue.New(queue.Config[string]{Limit: 1, MaxBackoff: 20 * time.Second,
		OnFailure: func(name string, err error, _ time.Duration) {
			a.Log.Warn("cannot replace a PersistentVolume, or drop old labels, which will be retried", "name", name, "error", err)
		},
		Run: func(ctx context.Context, name string) (time.Duration, error) {
			if name == "" {
				return time.Minute, errors.Join(replacer.Resume(ctx), a.dropLabels(ctx))
			}
			r.mu.Lock()
			wanted := r.wanted[name]
			r.mu.Unlock()
			a.Log.Info("replacing a PersistentVolume, so that it follows its volume's homes", "name", name)
			err := replacer.Replace(ctx, name, wanted.affinity)
			if claim := a.claimOf(wanted.volumeID); err == nil && claim != nil {
				a.events.recorder.Event(claim, corev1.EventTypeNormal, "VolumeReplaced",
					"Its PersistentVolume has been replaced with a copy that follows the volume between nodes. No data is lost, whatever the event ClaimLost says.")
			}
			if errors.Is(err, replace.ErrRetired) || apierrors.IsNotFound(err) {
				err = nil
			}
			r.mu.Lock()
			defer r.mu.Unlock()
			wanted = r.wanted[name]
			if wanted.failure = err; err == nil {
				delete(r.wanted, name)
			} else {
				r.wanted[name] = wanted
			}
			changed(wanted.volumeID)
			return queue.Never, err
		}})
	r.queue.Add("")
	r.queue.Start(ctx)
}

// ask queues a replacement, and returns why the last attempt at it has failed.
func (r *replacements) ask(name string, wanted replacement) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	last, isQueued := r.wanted[name]
	wanted.failure = last.failure
	if r.wanted[name] = wanted; !isQueued {
		r.queue.Add(name)
	}
	return last.failure
}
