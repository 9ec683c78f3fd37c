// An open model as the bridge sees it, which reads its bytes for another process. Types only.

import type { OpenModel } from '../../model/model.js'
import type { SavableModel } from './backend.js'

export type { Flow } from '../../model/flow.js'
export type { FlowRequest } from '../../model/flow-items.js'
export type { OpenWindow } from '../../model/open-window.js'

/** Every model that a backend opens is one. */
export type FlowingModel = SavableModel & Pick<OpenModel, 'openWindow' | 'flow' | 'locate' | 'fetchAhead'>
